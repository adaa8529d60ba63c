#!/bin/bash
# folders.sh TYPES RESERVED TARGET... -- FOLDER...: prints options of `apptainer exec`, each with a NUL after it.
# They bind this host's file systems of those TYPES, and those of the FOLDERs that it has, at their own paths.
# RESERVED matches the image's own folders. Each TARGET is that of a bind which the user has asked for, and wins.
types=$1 reserved=$2 targets=() wanted=() chosen=()
shift 2
while [ "$1" != -- ]; do targets+=("$1") && shift; done
shift

while read -r source point type _; do
    printf -v point %b "${point//\\/\\0}"
    # An automounter's folder brings what is mounted in it later. A direct map may be any kind of file system.
    if [[ $type =~ ^($types)$ || ($type = autofs && $source != systemd-1) ]]; then wanted+=("$point"); fi
done </proc/self/mounts

# Sites have links such as /project to /gpfs/project.
mounts=("${wanted[@]}")
for link in /*; do
    if [ -L "$link" ] && [ ${#mounts[@]} -gt 0 ]; then
        leads_to=$(readlink "$link")
        for point in "${mounts[@]}"; do
            if [[ /${leads_to#/}/ = "$point"/* ]]; then wanted+=("$link"); fi
        done
    fi
done
wanted+=("$@")
if [ ${#wanted[@]} = 0 ]; then exit 0; fi

while IFS= read -r -d '' folder; do
    if [[ $folder =~ ^($reserved)$ ]]; then continue; fi
    for other in "${targets[@]}"; do
        # Apptainer could not make the mount point for a target inside it.
        if [[ $folder/ = "$other"/* ]] || [[ $other = "$folder"/* && ! -e $other ]]; then continue 2; fi
    done
    for other in "${chosen[@]}"; do
        if [[ $folder/ = "$other"/* ]]; then continue 2; fi
    done
    # One that is closed to this user would stop the container, and one whose server is down would hang it.
    if timeout -s KILL 5 test -x "$folder/." -o -f "$folder" </dev/null >/dev/null 2>&1; then
        chosen+=("$folder")
        printf '%s\0' --mount "type=bind,\"source=${folder//\"/\"\"}\",\"destination=${folder//\"/\"\"}\""
    fi
done < <(printf '%s\0' "${wanted[@]}" | LC_ALL=C sort -zu)
