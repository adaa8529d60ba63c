#!/bin/bash
# workers.sbatch RUN ARRAY GROUP TASKS NODES_PER_TASK WORKERS: one container on each node of an array task.
# shellcheck disable=SC2317  # it does not see that the trap calls finish
run=$1 array=$2 group=$3 tasks=$4 nodes_per_task=$5 workers=$6
: 2>/dev/null <"${run%/*}" # Or NFS may still take this name for an earlier run's.
if [ "$nodes_per_task" -gt 1 ] && [ "${7:-}" != on-node ]; then
    # Some versions of srun do not inherit the CPU count. If one node fails, the others still have data to hand over.
    cpus=${SLURM_CPUS_PER_TASK:-${SLURM_NTASKS_PER_NODE:-}}
    exec srun --export=ALL --nodes="$nodes_per_task" --ntasks="$nodes_per_task" --ntasks-per-node=1 --wait=0 \
        ${cpus:+"--cpus-per-task=$cpus"} --mpi=none --kill-on-bad-exit=0 --propagate=NONE \
        bash "$run/slurm/workers.sbatch" "$@" on-node
fi
# shellcheck source=slurm/common.sh
source "$run/slurm/common.sh"
node=$((${SLURM_ARRAY_TASK_ID:-0} * nodes_per_task + ${SLURM_NODEID:-0}))
lost_scheduler=3
: 2>/dev/null >>"$run/workers-began" # Its date is the first job's start, for the report.

# take_turn JOB: true for one task of the run in each ten seconds, so that a thousand do not call Slurm at once.
take_turn() {
    local turn
    turn=$run/exits/.$1.$(($(date +%s) / 10))
    mkdir "$turn" 2>/dev/null || [ ! -d "$turn" ]
}

# True only if Slurm answers and has no such job.
scheduler_is_gone() {
    local jobs
    jobs=$(call_slurm "${list_scheduler[@]}") && ! has_jobs 'PENDING|RUNNING|SUSPENDED|CONFIGURING|REVOKED' "$jobs" || return
    : <"$run/logs"
    if has logs/scheduler.log; then
        end_run failed scheduler-failed "the scheduler's job was killed or lost its node" scheduler.log
    else
        end_run failed scheduler-failed "the scheduler's job was cancelled before it started, or the site's Prolog failed"
    fi
}

cancel_the_run() {
    trap exit TERM
    call_slurm_with_retries "${cancel_pending_workers[@]}"
    call_slurm_with_retries "${cancel_clients[@]}"
    if grep -qs '"failed"' "$run/end.json"; then call_slurm_with_retries "${cancel_scheduler[@]}"; fi
    call_slurm_with_retries "${cancel_workers[@]}"
}

finish() {
    local status=$? pause
    await_cancellation "$status"
    remove_scratch
    record_exit "$array.$node" "$status"
    if [ "$status" = 0 ] || $cancelled; then return; fi
    trap exit TERM
    if [ "$status" != "$lost_scheduler" ]; then
        if ! has end.json && take_turn crashed && scheduler_is_gone; then cancel_the_run; fi
    elif take_turn cancelling; then
        # The scheduler's own script knows better what happened, and Slurm needs a moment to see that it is gone.
        for pause in 1 2 4 8; do
            if ! has end.json; then sleep $pause; fi
            if has end.json || scheduler_is_gone; then
                cancel_the_run
                return
            fi
        done
    fi
}
trap finish EXIT
trap 'finish_cancelled 0' TERM
if has end.json; then exit $lost_scheduler; fi

before_prologue "$workers_folder"
# shellcheck source=/dev/null
source "$run/slurm/prologue.sh"
after_prologue
# The scheduler has handed over to a new job, which may still be in the queue.
while has handover && ! has scheduler.json; do
    if has end.json || { take_turn waiting && scheduler_is_gone; }; then exit $lost_scheduler; fi
    sleep 1
done
start_runtime agent "$array" "$group" "$tasks" "$nodes_per_task" "$workers" "$node"

# Slurm also releases this job when the scheduler's is cancelled while pending.
while ! read -r -t 4 -u 4 _ && runtime_is_running && ! has scheduler.json; do
    if has end.json || { take_turn waiting && scheduler_is_gone; }; then exit $lost_scheduler; fi
done
wait "$runtime_pid"
