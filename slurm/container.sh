# shellcheck shell=bash disable=SC2154
# Starts a role of a run: in the run's image, or with none on this host itself. Jobs, clients and `doctor` all do it so.
# It needs $run, $scratch and the values of a Container (ibstack/host/container/roles.py), and runs where the role will.

# Notes this shell's variables for the role. A job does so right after its prologue.
keep_variables() {
    _ibstack_variables=$(IBSTACK_UCX_CONF=$(site_ucx_conf) command env -0 | command base64)
}

# Prints what this host's ucx.conf files say, in UCX's order. The role keeps what describes the fabric.
site_ucx_conf() {
    local folder
    for folder in /etc/ucx "${HOME:-}" "${UCX_CONFIG_DIR:-}"; do
        if [ -f "$folder/ucx.conf" ]; then printf '\n[]\n' && command head -c 30000 "$folder/ucx.conf" 2>/dev/null; fi
    done
}

# Where a signature is required, only the bytes that `submit` has checked may run.
check_image() {
    if [[ -z $image_sha256 || $(sha256sum <"$image") = "$image_sha256  -" ]]; then return; fi
    echo "ibstack: the image has changed since its signature was checked. Submit again." >&2
    return 1
}

# mount_folder FOLDER [ro]: at its own path. Unlike --bind, this takes any name.
mount_folder() {
    local quoted=${1//\"/\"\"}
    mounts+=(--mount "type=bind,\"source=$quoted\",\"destination=$quoted\"${2:+,$2}")
}

# Prints this host's network file systems and the links that lead into them, each with a NUL after it.
network_folders() {
    local source point type link leads_to points=() _
    while read -r source point type _; do
        printf -v point %b "${point//\\/\\0}"
        # An automounter's folder brings what is mounted in it later. A direct map may be any kind of file system.
        if [[ $type =~ ^($network_types)$ || ($type = autofs && $source != systemd-1) ]]; then points+=("$point"); fi
    done </proc/self/mounts
    if [ ${#points[@]} = 0 ]; then return; fi
    printf '%s\0' "${points[@]}"
    # Sites have links such as /project to /gpfs/project.
    for link in /*; do
        if [ -L "$link" ]; then
            leads_to=$(readlink "$link")
            for point in "${points[@]}"; do
                if [[ /${leads_to#/}/ = "$point"/* ]]; then printf '%s\0' "$link"; fi
            done
        fi
    done
}

# Mounts those of the network folders and the linked folders that this host has. The user's own binds win.
mount_data_folders() {
    local folder other chosen=()
    while IFS= read -r -d '' folder; do
        if [[ -z $folder || $folder =~ ^($reserved_folders)$ ]]; then continue; fi
        for other in "${bind_targets[@]}"; do
            # Apptainer could not make the mount point for a target inside it.
            if [[ $folder/ = "$other"/* ]] || [[ $other = "$folder"/* && ! -e $other ]]; then continue 2; fi
        done
        for other in "${chosen[@]}"; do
            if [[ $folder/ = "$other"/* ]]; then continue 2; fi
        done
        # One that is closed to this user would stop the container, and one whose server is down would hang it.
        if timeout -s KILL 5 test -x "$folder/." -o -f "$folder" </dev/null >/dev/null 2>&1; then
            chosen+=("$folder")
            mount_folder "$folder"
        fi
    done < <({ network_folders && printf '%s\0' "${linked_folders[@]}"; } | LC_ALL=C sort -zu)
}

needs_gpu_driver() {
    # On a compute node, only a GPU that Slurm has granted counts. Any image may hold a package that uses it.
    if [ -n "${SLURMD_NODENAME:-}" ]; then
        [[ -n ${CUDA_VISIBLE_DEVICES:-} || ${group:-} = gpu ]]
    else
        $gpu_image && [ -e /dev/nvidiactl ]
    fi
}

# Sets `container` to the words that go before a command. With no image there are none.
make_container() {
    local mounts=()
    container=("${apptainer[@]}")
    if [ ${#container[@]} = 0 ]; then return; fi
    if [ ! -x "${container[0]}" ]; then container[0]=${container[0]##*/}; fi # A node may keep it elsewhere.
    if ! $contain; then mount_data_folders; fi
    # A job's prologue or options have changed its folder.
    if [[ -n ${start_folder:-} && ! $start_folder =~ ^($reserved_folders)$ ]]; then mount_folder "$start_folder"; fi
    mounts+=("${binds[@]}") # Later, so that they lie on top.
    if [ -n "$scratch" ]; then mount_folder "$scratch"; fi
    # Bound without --contain, the devices would be nodev and could not be opened.
    if $contain && [ -d /dev/infiniband ]; then mounts+=(--bind /dev/infiniband); fi
    if needs_gpu_driver; then mounts+=(--nv); fi
    if [ -d "$spare_ucx" ]; then mount_folder "$spare_ucx" ro; fi
    container+=("${mounts[@]}" --pwd "${start_folder:-$workdir}" "$image")
}

# start_role ROLE ARGUMENT...: takes the place of this shell, or of the subshell that calls it.
start_role() {
    local role=("$python" "${python_options[@]}" "$runtime" "$1" "$run" "$scratch" "${@:2}") variables
    make_container
    # The role takes from these what it needs. They may be tokens, so they touch neither a disk nor a command line.
    exec {variables}< <(printf %s "$_ibstack_variables" | base64 -d)
    exec "${container[@]}" env "IBSTACK_VARIABLES=$variables:$!" "${role[@]}"
}

# print_role ROLE ARGUMENT...: the words of a command that would start it, each with a NUL after it.
print_role() {
    local name kept=()
    make_container
    # Inside an salloc, the first keeps a client to its own GPUs.
    for name in CUDA_VISIBLE_DEVICES IBSTACK_RDMA; do
        if [ -n "${!name+set}" ]; then kept+=("$name=${!name}"); fi
    done
    printf '%s\0' "${container[@]}" ${kept[0]:+env} "${kept[@]}"
    printf '%s\0' "$python" "${python_options[@]}" "$runtime" "$1" "$run" "$scratch" "${@:2}"
}

# Prints the words that go before any command in the image, each with a NUL after it.
print_container() {
    make_container
    printf '%s\0' "${container[@]}"
}
