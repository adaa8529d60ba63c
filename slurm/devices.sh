#!/bin/bash
# devices.sh CONTAIN GPU_IMAGE [GROUP]: prints the options of `apptainer exec` that pass this host's devices in.
# Jobs, clients and `ibstack doctor` all ask it, on the host where their container starts.

# Bound without --contain, the devices would be nodev and could not be opened.
if [ "$1" = true ] && [ -d /dev/infiniband ]; then echo --bind /dev/infiniband; fi

has_gpu() {
    # On a compute node, only a GPU that Slurm has granted counts.
    if [ -n "${SLURMD_NODENAME:-}" ]; then [[ -n ${CUDA_VISIBLE_DEVICES:-} || $1 = gpu ]]; else [ -e /dev/nvidiactl ]; fi
}
if [ "$2" = true ] && has_gpu "${3:-}"; then echo --nv; fi
