/* Stands in for libnvidia-ml.so.1, under the real pynvml: four GPUs of 40 GiB that run nothing.
 * As under Slurm's device cgroup and without --nv, a process with no CUDA_VISIBLE_DEVICES finds no driver. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, NO_DRIVER = 9, GPUS = 4 };
typedef intptr_t Gpu; /* its index + 1; a MIG slice has GPUS more */
typedef unsigned long long Bytes;
struct pci { char legacy[16]; unsigned numbers[5]; char bus[32]; };
static int number(Gpu gpu) { return (gpu - 1) % GPUS; }

int nvmlInitWithFlags(unsigned flags) { return getenv("CUDA_VISIBLE_DEVICES") ? OK : NO_DRIVER; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "550.0"); return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = atoi(getenv("STAND_IN_CUDA") ?: "12040"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *gpu) { *gpu = index + 1; return index < GPUS ? OK : INVALID; }
int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu *gpu) {
    int index;
    if (sscanf(uuid + 3, "-stand-in-%d", &index) != 1 || index >= GPUS) return NOT_FOUND;
    *gpu = index + 1 + GPUS * (uuid[0] == 'M');
    return OK;
}
int nvmlDeviceGetIndex(Gpu gpu, unsigned *index) { *index = number(gpu); return OK; }
int nvmlDeviceGetUUID(Gpu gpu, char *text, unsigned size) {
    sprintf(text, "%s-stand-in-%d", gpu > GPUS ? "MIG" : "GPU", number(gpu));
    return OK;
}
int nvmlDeviceGetName(Gpu gpu, char *text, unsigned size) { strcpy(text, "Stand-in"); return OK; }
int nvmlDeviceGetPciInfo_v3(Gpu gpu, struct pci *info) {
    sprintf(info->bus, "00000000:F%X:00.0", number(gpu) + 10);
    return gpu > GPUS ? INVALID : OK;
}
int nvmlDeviceGetMemoryInfo(Gpu gpu, Bytes *memory) {
    memory[0] = 40ULL << 30, memory[1] = 39ULL << 30, memory[2] = 1ULL << 30;
    return OK;
}
/* A core that no job is given. */
int nvmlDeviceGetCpuAffinity(Gpu gpu, unsigned words, unsigned long *mask) { mask[words - 1] = 1UL << 63; return OK; }
int nvmlDeviceIsMigDeviceHandle(Gpu gpu, unsigned *is) { *is = gpu > GPUS; return OK; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Gpu slice, Gpu *gpu) { *gpu = slice - GPUS; return OK; }
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu gpu, unsigned *count) { *count = 0; return OK; }
int nvmlDeviceGetComputeRunningProcesses_v2(Gpu gpu, unsigned *count) { *count = 0; return OK; }
int nvmlDeviceGetMigMode(void) { return UNSUPPORTED; }
int nvmlDeviceGetUtilizationRates(void) { return UNSUPPORTED; }
int nvmlDeviceGetBAR1MemoryInfo(void) { return UNSUPPORTED; }
