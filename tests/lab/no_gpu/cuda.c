/* Stands in for libcuda.so.1, and for the few calls of the CUDA runtime that CuPy needs to hold and copy arrays.
 * It runs no kernel. As on a GPU, the host faults if it touches device memory, a thread needs a current context, and a
 * copy on a stream of CuPy's lands only when somebody waits for it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, INVALID = 1, NO_MEMORY = 2, NO_DEVICE = 100, NO_CONTEXT = 201, NOT_FOUND = 500, UNSUPPORTED = 801 };
enum { MOST_BLOCKS = 4096, LAST_DEFAULT_STREAM = 2 };
#define CONTEXT ((void *)0x1000)
#define CAPACITY (40ULL << 30)
#define NEEDS_CONTEXT if (!current) return NO_CONTEXT

/* For the tests. */
long stand_in_contexts, stand_in_ucx_came_first, stand_in_bytes_to_host, stand_in_bytes_between_gpus;

struct block { char *address, *contents; size_t size; int file; uint64_t number; };
struct late_copy { void *target, *data; size_t size; struct late_copy *next; };
struct ipc_handle { int pid, file; size_t size; char padding[48]; };
static struct block blocks[MOST_BLOCKS];
static struct late_copy *late;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread void *current, *stack[16];
static __thread int depth;

static struct block *block_at(const void *address) {
    for (struct block *b = blocks; b < blocks + MOST_BLOCKS; b++)
        if ((char *)address >= b->address && (char *)address < b->address + b->size) return b;
    return NULL;
}
static void *contents(const void *address) {
    struct block *b = block_at(address);
    return b ? b->contents + ((char *)address - b->address) : (void *)address;
}
static int map(void **address, int file, size_t size) {
    static uint64_t made;
    pthread_mutex_lock(&lock);
    struct block *b = blocks;
    while (b->size) b++;
    b->address = *address = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    b->contents = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    b->file = file, b->number = ++made, b->size = size;
    pthread_mutex_unlock(&lock);
    return OK;
}
static int land_late_copies(void) {
    pthread_mutex_lock(&lock);
    for (struct late_copy *copy; (copy = late); free(copy->data), free(copy)) {
        if (block_at(copy->target)) memcpy(contents(copy->target), copy->data, copy->size);
        late = copy->next;
    }
    pthread_mutex_unlock(&lock);
    return OK;
}
static int is_called_by_ucx(void *caller) {
    Dl_info library;
    return dladdr(caller, &library) && strstr(library.dli_fname, "libuct");
}

int cuInit(unsigned flags) { return getenv("CUDA_VISIBLE_DEVICES") ? OK : NO_DEVICE; }
int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuGetErrorString(int code, const char **text) { *text = "stand-in error"; return OK; }
int cuGetErrorName(int code, const char **text) { *text = "STAND_IN_ERROR"; return OK; }
static int lacking(void) { return UNSUPPORTED; }
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    char newer[200];
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = dlsym(self, newer) ?: dlsym(self, name) ?: lacking;
    if (status) *status = OK;
    return OK;
}

/* Each process sees one device, the first of CUDA_VISIBLE_DEVICES. */
int cuDeviceGetCount(int *count) {
    if (!stand_in_contexts && is_called_by_ucx(__builtin_return_address(0))) stand_in_ucx_came_first = 1;
    *count = !cuInit(0);
    return cuInit(0);
}
int cuDeviceGet(int *device, int index) { *device = 0; return index ? INVALID : OK; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Stand-in"); return OK; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 7, 16); return OK; }
int cuDeviceGetUuid(char *uuid, int device) { return cuDeviceGetUuid_v2(uuid, device); }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = CAPACITY; return OK; }
int cuMemGetInfo_v2(size_t *available, size_t *total) { *available = *total = CAPACITY; return OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { UNIFIED_ADDRESSING = 41, CAPABILITY_MAJOR = 75 };
    *value = attribute == CAPABILITY_MAJOR ? 9 : attribute == UNIFIED_ADDRESSING;
    return OK;
}

int cuDevicePrimaryCtxRetain(void **context, int device) { stand_in_contexts = 1, *context = CONTEXT; return cuInit(0); }
int cuDevicePrimaryCtxRelease_v2(int device) { return OK; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0, *active = stand_in_contexts; return OK; }
int cuCtxSetCurrent(void *context) { current = context; return OK; }
int cuCtxGetCurrent(void **context) { *context = current; return OK; }
int cuCtxPushCurrent_v2(void *context) { stack[depth++] = current, current = context; return OK; }
int cuCtxPopCurrent_v2(void **context) {
    NEEDS_CONTEXT;
    if (context) *context = current;
    current = depth ? stack[--depth] : NULL;
    return OK;
}
int cuCtxGetDevice(int *device) { NEEDS_CONTEXT; *device = 0; return OK; }
int cuCtxGetId(void *context, unsigned long long *number) { *number = 1; return context || current ? OK : NO_CONTEXT; }
int cuCtxSynchronize(void) { NEEDS_CONTEXT; return land_late_copies(); }

int cuMemAlloc_v2(void **address, size_t size) {
    NEEDS_CONTEXT;
    if (size > CAPACITY) return NO_MEMORY;
    int file = memfd_create("stand-in", MFD_CLOEXEC);
    return !size || ftruncate(file, size) ? INVALID : map(address, file, size);
}
int cuMemFree_v2(void *address) {
    struct block *b = block_at(address);
    if (!b) return INVALID;
    struct block old = *b;
    b->size = 0;
    munmap(old.address, old.size), munmap(old.contents, old.size), close(old.file);
    return OK;
}
int cuMemGetAddressRange_v2(void **start, size_t *size, void *address) {
    struct block *b = block_at(address);
    if (b && start) *start = b->address;
    if (b && size) *size = b->size;
    return b ? OK : NOT_FOUND;
}
int cuPointerGetAttributes(unsigned count, int *attributes, void **values, void *address) {
    struct block *b = block_at(address);
    while (count--) switch (attributes[count]) {
        case 1: *(void **)values[count] = b ? CONTEXT : NULL; break;
        case 2: *(unsigned *)values[count] = b ? 2 : 0; break;             /* the kind of memory */
        case 3: *(void **)values[count] = b ? address : NULL; break;
        case 7: *(uint64_t *)values[count] = b ? b->number : 0; break;
        case 10: *(char *)values[count] = !!b; break;                      /* it can be shared by IPC */
        case 11: *(void **)values[count] = b ? b->address : NULL; break;
        case 12: *(size_t *)values[count] = b ? b->size : 0; break;
        case 17: *(void **)values[count] = NULL; break;                    /* its pool */
        case 6: case 8: *(char *)values[count] = 0; break;
        default: *(int *)values[count] = 0;
    }
    return OK;
}
int cuPointerGetAttribute(void *value, int attribute, void *address) {
    return block_at(address) ? cuPointerGetAttributes(1, &attribute, &value, address) : INVALID;
}
int cuIpcGetMemHandle(struct ipc_handle *handle, void *address) {
    struct block *b = block_at(address);
    if (b) *handle = (struct ipc_handle){getpid(), b->file, b->size}, memcpy(handle->padding, &b->number, 8);
    return b ? OK : INVALID;
}
int cuIpcOpenMemHandle_v2(void **address, struct ipc_handle handle, unsigned flags) {
    NEEDS_CONTEXT;
    char path[64];
    sprintf(path, "/proc/%d/fd/%d", handle.pid, handle.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    return file < 0 || lseek(file, 0, SEEK_END) != handle.size ? INVALID : map(address, file, handle.size);
}
int cuIpcCloseMemHandle(void *address) { return cuMemFree_v2(address); }

int cuMemcpy(void *target, const void *source, size_t size) {
    NEEDS_CONTEXT;
    memmove(contents(target), contents(source), size);
    return OK;
}
#define COPY(name) int name(void *target, const void *source, size_t size) { return cuMemcpy(target, source, size); }
COPY(cuMemcpyAsync) COPY(cuMemcpyHtoD_v2) COPY(cuMemcpyHtoDAsync_v2) COPY(cuMemcpyDtoH_v2) COPY(cuMemcpyDtoHAsync_v2)
int cuMemcpyDtoDAsync_v2(void *target, const void *source, size_t size) {
    stand_in_bytes_between_gpus += size;
    return cuMemcpy(target, source, size);
}

int cuStreamCreate(intptr_t *stream) {
    static intptr_t last = LAST_DEFAULT_STREAM;
    NEEDS_CONTEXT;
    *stream = ++last;
    return OK;
}
int cuStreamAddCallback(void *stream, void (*call)(void *, int, void *), void *argument) { call(stream, OK, argument); return OK; }
int cuEventCreate(void **event) { *event = CONTEXT; return OK; }
#define ALWAYS(result, name) int name() { return result; }
ALWAYS(OK, cuStreamSynchronize) ALWAYS(OK, cuStreamDestroy_v2) ALWAYS(OK, cuEventRecord) ALWAYS(OK, cuEventQuery)
ALWAYS(OK, cuCtxSetFlags) ALWAYS(OK, cuEventDestroy_v2) ALWAYS(OK, cuPointerSetAttribute) ALWAYS(OK, cuMemHostRegister_v2) ALWAYS(OK, cuMemHostUnregister)
/* UCX's module does not load without these. */
#define LACKING(name) ALWAYS(UNSUPPORTED, name)
LACKING(cuMemAddressFree) LACKING(cuMemAddressReserve) LACKING(cuMemAllocManaged) LACKING(cuMemCreate) LACKING(cuMemMap)
LACKING(cuMemExportToShareableHandle) LACKING(cuMemGetAllocationGranularity) LACKING(cuMemImportFromShareableHandle)
LACKING(cuMemGetAllocationPropertiesFromHandle) LACKING(cuMemPoolDestroy) LACKING(cuMemPoolExportPointer)
LACKING(cuMemPoolExportToShareableHandle) LACKING(cuMemPoolImportFromShareableHandle) LACKING(cuMemPoolImportPointer)
LACKING(cuMemPoolSetAccess) LACKING(cuMemRangeGetAttribute) LACKING(cuMemRelease) LACKING(cuMemSetAccess) LACKING(cuMemUnmap)
ALWAYS(INVALID, cuMemRetainAllocationHandle)

/* The runtime. cupy_backends.py leads CuPy's own copy of each of these here. */
int cudaSetDevice(int device) { return cuDevicePrimaryCtxRetain(&current, device); }
int cudaGetDevice(int *device) { *device = 0; return cuInit(0); }
int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaDeviceGetAttribute(int *value, int attribute, int device) { return cuDeviceGetAttribute(value, attribute, device); }
int cudaMemGetInfo(size_t *available, size_t *total) { return cudaSetDevice(0) ?: cuMemGetInfo_v2(available, total); }
int cudaMalloc(void **address, size_t size) { return cudaSetDevice(0) ?: cuMemAlloc_v2(address, size); }
int cudaFree(void *address) { return address ? cuMemFree_v2(address) : cudaSetDevice(0); }
int cudaHostAlloc(void **address, size_t size) { *address = malloc(size); return OK; }
int cudaFreeHost(void *address) { free(address); return OK; }
int cudaPointerGetAttributes(struct { int kind, device; void *on_device, *on_host; } *facts, void *address) {
    facts->kind = block_at(address) ? 2 : 0, facts->device = 0, facts->on_device = address, facts->on_host = NULL;
    return OK;
}
int cudaMemcpy(void *target, const void *source, size_t size) {
    if (!block_at(target)) stand_in_bytes_to_host += size;
    return cudaSetDevice(0) ?: cuMemcpy(target, source, size);
}
int cudaMemcpyAsync(void *target, const void *source, size_t size, int kind, uintptr_t stream) {
    if (stream <= LAST_DEFAULT_STREAM || !block_at(target)) return cudaMemcpy(target, source, size);
    struct late_copy *copy = malloc(sizeof *copy);
    pthread_mutex_lock(&lock);
    *copy = (struct late_copy){target, memcpy(malloc(size), contents(source), size), size, late};
    late = copy;
    pthread_mutex_unlock(&lock);
    return OK;
}
int cudaStreamCreateWithFlags(intptr_t *stream) { return cudaSetDevice(0) ?: cuStreamCreate(stream); }
int cudaStreamCreateWithPriority(intptr_t *stream) { return cudaStreamCreateWithFlags(stream); }
int cudaStreamSynchronize(uintptr_t stream) { return stream > LAST_DEFAULT_STREAM ? land_late_copies() : OK; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return OK; }
int cudaDeviceSynchronize(void) { return land_late_copies(); }
int cudaEventCreateWithFlags(void **event) { return cuEventCreate(event); }
ALWAYS(OK, cudaStreamDestroy) ALWAYS(OK, cudaEventRecord) ALWAYS(OK, cudaEventQuery) ALWAYS(OK, cudaEventDestroy)
ALWAYS(OK, cudaGetLastError)
