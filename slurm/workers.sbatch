#!/bin/bash
# workers.sbatch RUN ARRAY GROUP TASKS NODES_PER_TASK WORKERS: one container on each node of an array task.
# shellcheck disable=SC2317  # it does not see that the trap calls finish
run=$1 array=$2 nodes_per_task=$5
if [ "$nodes_per_task" -gt 1 ] && [ "${7:-}" != on-node ]; then
    # Some versions of srun do not inherit the CPU count.
    exec srun --export=ALL --nodes="$nodes_per_task" --ntasks="$nodes_per_task" --ntasks-per-node=1 --wait=0 \
        ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} --mpi=none --kill-on-bad-exit=1 \
        bash "$run/slurm/workers.sbatch" "$@" on-node
fi
# shellcheck source=slurm/common.sh
source "$run/slurm/common.sh"
node=$((${SLURM_ARRAY_TASK_ID:-0} * nodes_per_task + ${SLURM_NODEID:-0}))
lost_scheduler=3

# One task does this for all, so that a thousand do not call Slurm at once. The others end by themselves.
cancel_the_run() {
    if ! mkdir "$run/cancelling" 2>/dev/null && [ -d "$run/cancelling" ]; then return; fi
    insist "${cancel_pending_workers[@]}"
    insist "${cancel_clients[@]}"
    if grep -q '"failed"' "$run/end.json"; then insist "${cancel_scheduler[@]}"; fi
    rmdir "$run/cancelling"
    insist "${cancel_workers[@]}"
}

finish() {
    local status=$?
    trap '' TERM
    remove_scratch
    record_exit "$array.$node" "$status"
    if [ "$status" = 0 ] || $cancelled; then return; fi
    if [ ! -e "$run/end.json" ] && scheduler_is_gone; then
        end_run failed "the scheduler's job has ended or was cancelled without notice" scheduler.log
        cancel_the_run
    elif [ -e "$run/end.json" ] && [ "$status" = "$lost_scheduler" ]; then
        cancel_the_run
    fi
}
trap finish EXIT
trap 'cancelled=true; exit 0' TERM
if [ -e "$run/end.json" ]; then exit $lost_scheduler; fi

before_prologue
# shellcheck source=/dev/null
source "$run/slurm/prologue.sh"
after_prologue
start_runtime agent "$array" "$3" "$4" "$5" "$6" "$node"

# Slurm also releases this job when the scheduler's is cancelled while pending.
pause=5
until read -r -t "$pause" -u 4 _ status; do
    if [ -e "$run/scheduler.json" ]; then
        read -r -u 4 _ status
        break
    fi
    if scheduler_is_gone; then exit $lost_scheduler; fi
    pause=$((pause < 30 ? pause + 5 : 30))
done
exit "$status"
