#!/bin/bash
# client.sbatch RUN COUNT COMMAND...: one client of a detached run. The run ends when all of them have.
run=$1 count=$2 client=("${@:3}")
: 2>/dev/null <"${run%/*}" # Or NFS may still take this name for an earlier run's.
# shellcheck source=slurm/common.sh
source "$run/slurm/common.sh"
index=${SLURM_ARRAY_TASK_ID:-0}

finish() {
    local status=$?
    trap '' TERM
    remove_scratch
    if [ "$status" != 0 ] && [ "$stage" = container ] && ! $cancelled; then say "the script exited with status $status"; fi
    # A scheduler that hands over cancels this job, and queues another in its place.
    if ! has handover || [ "$(cat "$run/handover")" -lt "${started/./}" ]; then record_exit "client.$index" "$status"; fi
}
trap finish EXIT
trap 'finish_cancelled 143' TERM
if has end.json; then exit 1; fi
export IBSTACK_HINTS=6
_ibstack_workdir=$workdir

before_prologue "$workdir"
# shellcheck source=/dev/null
source "$run/slurm/prologue.sh"
builtin cd "$_ibstack_workdir" || exit 1 # The script and its arguments were named from here.
after_prologue
exec 6> >("$BASH" "$run/slurm/hints.sh")
start_role exec "$index/$count" "${client[@]}" &
wait $!
