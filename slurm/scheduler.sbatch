#!/bin/bash
# scheduler.sbatch RUN: runs the scheduler, calls Slurm for it, and cancels the run's other jobs when it ends.
# shellcheck disable=SC2317  # it does not see that the trap calls finish
run=$1
: 2>/dev/null <"${run%/*}" # Or NFS may still take this name for an earlier run's.
# shellcheck source=slurm/common.sh
source "$run/slurm/common.sh"
: 2>/dev/null >>"$run/scheduler-began" # Its date is for the report.
calls=() frozen=false
handing_over=75 # The runtime's exit status when its workers are still in the queue, and its time runs short.

# Queues a new scheduler, and new jobs for the clients that wait with it. The worker jobs keep their place in the queue.
hand_over() {
    local job
    date +%s%N >"$run/handover" && rm -f "$run/state.json" || return
    call_slurm "${cancel_clients[@]}"
    job=$(call_slurm "${submit_scheduler[@]}" | grep -oE '[0-9]+(;\S+)?$' | tail -n 1) && [ "$job" ] || return
    if [ ${#submit_clients[@]} -gt 0 ]; then call_slurm "${submit_clients[@]//<scheduler>/${job%;*}}"; fi
}

explain_end() {
    local status=$1 how due state code
    if $cancelled; then
        # While a job is ending, squeue does not say why. Slurm's line in the log does.
        due=$(tail -n 100 "$run/logs/scheduler.log" | grep -avF "$printed_mark" | sed -nE 's/.*CANCELLED AT [^ ]+ DUE TO ([A-Z ]*[A-Z]).*/\1/p' | tail -n 1)
        IFS=' ' read -r state code how <<<"${cancel_endings[${due:-other}]:-${cancel_endings[other]}}"
        end_run "$state" "$code" "${how/HOST/$host}"
        return
    fi
    how=${exit_words[$stage]:-${exit_words[$status]:-${exit_words[other]}}}
    end_run failed scheduler-failed "the scheduler on $host ${how/STATUS/$status}" scheduler.log
}

finish() {
    local status=$? _
    await_cancellation "$status"
    if [ "$status" = "$handing_over" ] && ! $cancelled; then
        if hand_over; then
            remove_scratch
            exit 0
        fi
        end_run failed scheduler-failed "the workers were still in the queue, and no new scheduler could be queued" scheduler.log
    fi
    explain_end "$status"
    remove_scratch
    # An sbatch that is under way must land before the cancelling.
    if [ ${#calls[@]} -gt 0 ]; then wait "${calls[@]}" 2>/dev/null; fi
    call_slurm_with_retries "${cancel_pending_workers[@]}"
    # Workers that the scheduler has closed end by themselves, and should count as completed.
    if [ "$status" = 0 ] && ! $cancelled; then
        for _ in 1 2 3 4 5; do
            sleep 1
            if ! has_jobs RUNNING "$(call_slurm "${list_workers[@]}")"; then break; fi
        done
    fi
    call_slurm_with_retries "${cancel_workers[@]}"
    # Only a lost scheduler and the time limit are followed by another attempt.
    if has slurm/retry.sh && ! grep -qsE '"(scheduler-failed|time-limit)"' "$run/end.json"; then
        call_slurm_with_retries "${cancel_retry[@]}"
    fi
    call_slurm_with_retries "${cancel_clients[@]}"
    if $frozen; then call_slurm_with_retries "${cancel_scheduler[@]}"; fi
}
trap finish EXIT
trap 'finish_cancelled 0' TERM
if has end.json; then exit 0; fi

# Slurm would notice the met dependency only in its next pass, half a minute from now. An update starts one.
# A dependency that the user has set stays.
release_waiting_jobs() {
    local job dependency
    call_slurm "${list_waiting[@]}" | grep '^[0-9]*,' | sort -u | while IFS=, read -r job dependency; do
        if [[ $dependency =~ ^(after:$SLURM_JOB_ID(\([a-z]+\))?|\(null\))?$ ]]; then
            call_slurm "${release[@]}" "JobId=$job" Dependency=
        fi
    done
}
release_waiting_jobs 2>/dev/null &

# A prologue or a mount can hang. A line on descriptor 5 calls this off.
watch_start() {
    read -r -t "$startup_timeout"
    if [ $? -le 128 ]; then return; fi
    end_run failed scheduler-failed "the scheduler on $host did not come up within $startup_timeout s (startup_timeout)" scheduler.log
    call_slurm_with_retries "${cancel_scheduler[@]}"
}
exec 5> >(watch_start)

# On the calling host it is no job: it has the caller's variables, and lacks a node's folders.
# shellcheck disable=SC2016
if ! $scheduler_is_on_a_node; then scratch_root='$TMPDIR'; fi
before_prologue "$workdir"
if $scheduler_is_on_a_node; then
    # shellcheck source=/dev/null
    source "$run/slurm/prologue.sh"
fi
after_prologue
start_runtime scheduler

call_for_runtime() {
    local word command=()
    while IFS= read -r -d '' word; do command+=("$word"); done <"$scratch/call.$1"
    call_slurm "${command[@]}" >"$scratch/call.$1.out" 2>"$scratch/call.$1.err"
    echo "answer $1 $?" >&3
}

# cpu_ticks PID: of the scheduler's event loop, which is its main thread. A second has 100.
cpu_ticks() {
    local fields
    read -ra fields < <(sed 's/.*) //' "/proc/$1/task/$1/stat" 2>/dev/null)
    echo $((${fields[11]:-0} + ${fields[12]:-0}))
}

# Reads the runtime's next line. A huge graph can keep it from writing one, so this fails only if it also uses no CPU.
await_runtime() {
    local step=$((grace > 15 ? 5 : (grace + 2) / 3)) quiet=0 ticks='' before
    until read -r -t $step -u 4 word argument; do
        before=$ticks ticks=$(cpu_ticks "$scheduler_pid")
        if [ $((ticks - ${before:-$ticks})) -ge $((2 * step)) ]; then
            quiet=0
            touch "$run/busy" 2>/dev/null # For the agents and the clients.
        elif [ $((quiet += step)) -ge "$grace" ]; then
            return 1
        fi
    done
}

scheduler_pid=0
read -r -u 4 word argument
(echo up >&5) 2>/dev/null
while [ "$word" != exit ]; do
    if [ "$word" = call ]; then
        call_for_runtime "$argument" &
        calls[argument % 8]=$!
    elif [ "$word" = alive ]; then
        scheduler_pid=$argument
    fi
    if ! await_runtime; then
        end_run failed scheduler-failed "the scheduler on $host froze: it gave no sign for $grace s (scheduler.grace)" scheduler.log
        frozen=true
        exit 1
    fi
done
exit "$argument"
