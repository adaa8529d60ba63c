#!/bin/bash
# scheduler.sbatch RUN: runs the scheduler, calls Slurm for it, and cancels the run's other jobs when it ends.
run=$1
# shellcheck source=slurm/common.sh
source "$run/slurm/common.sh"
calls=()

finish() {
    local status=$? _
    trap '' TERM
    if $cancelled; then
        end_run stopped "the scheduler's job was cancelled"
    else
        end_run failed "the scheduler on $host ended in its $stage step with status $status" scheduler.log
    fi
    # An sbatch that is under way must land before the cancelling.
    if [ ${#calls[@]} -gt 0 ]; then wait "${calls[@]}" 2>/dev/null; fi
    remove_scratch
    insist "${cancel_pending_workers[@]}"
    # Workers that the scheduler has closed end by themselves, and should count as completed.
    if [ "$status" = 0 ] && ! $cancelled; then
        for _ in 1 2 3 4 5; do
            sleep 1
            if [ -z "$(call_slurm "${list_workers[@]}")" ]; then break; fi
        done
    fi
    insist "${cancel_workers[@]}"
    insist "${cancel_clients[@]}"
    if $frozen; then insist "${cancel_scheduler[@]}"; fi
}
frozen=false
trap finish EXIT
trap 'cancelled=true; exit 0' TERM
if [ -e "$run/end.json" ]; then exit 0; fi

# Slurm would notice the met dependency only in its next pass, half a minute from now. An update starts one.
release_waiting_jobs() {
    local job
    for job in $(call_slurm "${list_waiting[@]}" | sort -u); do call_slurm "${release[@]}" "JobId=$job" Dependency=; done
}
release_waiting_jobs 2>/dev/null &

before_prologue
# shellcheck source=/dev/null
source "$run/slurm/prologue.sh"
after_prologue
start_runtime scheduler

call_for_runtime() {
    local word command=()
    while IFS= read -r -d '' word; do command+=("$word"); done <"$scratch/call.$1"
    call_slurm "${command[@]}" >"$scratch/call.$1.out" 2>"$scratch/call.$1.err"
    echo "answer $1 $?" >&3
}

heard=$SECONDS up=false
while :; do
    if read -r -t 2 -u 4 word argument; then
        heard=$SECONDS up=true
        case $word in
        exit) exit "$argument" ;;
        call)
            call_for_runtime "$argument" &
            calls[argument % 8]=$! ;;
        esac
    elif { $up && [ $((SECONDS - heard)) -gt "$grace" ]; } || [ $((SECONDS - heard)) -gt $((grace + startup_timeout)) ]; then
        end_run failed "the scheduler on $host froze: it gave no sign for $grace s (scheduler.grace)" scheduler.log
        frozen=true
        exit 1
    fi
done
