#!/bin/bash
# Jobs that do not go through the queue: steps of the current allocation, and processes on the calling host.
#   unqueued.sh RUN start step|process NAME LOG TASKS WORKER_CPUS SCRIPT ARGUMENT...    prints the job's id
#   unqueued.sh RUN list NAME...        prints ID|TASK|STATE|TIME LEFT|START|HOST|NAME|REASON for each task
#   unqueued.sh RUN cancel NAME|ID...
# Each task has a folder in RUN/unqueued, through which any host can see it and cancel it.
run=$1 verb=$2
shift 2
# shellcheck source=slurm/settings.example.sh
source "$run/slurm/settings.sh" || exit 1
shopt -s nullglob
book=$run/unqueued
first_id=4000000001 # above any of Slurm's
silence=90 kill_wait=20
printf -v now '%(%s)T' -1

# Sets name, host, cpus and state.
look_at() {
    local beat
    : 2>/dev/null <"$1" # so that NFS looks again
    IFS='|' read -r name host cpus 2>/dev/null <"$1/job" || return
    if ! read -r state 2>/dev/null <"$1/state"; then
        read -r beat <"$1/beat"
        if [ -e "$1/step" ]; then state=RUNNING; else state=PENDING; fi
        if [ $((now - ${beat:-$now})) -gt $silence ]; then state=NODE_FAIL; fi
    fi
}

# choose_hosts TASKS CPUS: each on the least used node that has room for it. Of equals, on the one with the most room.
choose_hosts() {
    local entry index best name host cpus state used=() free=()
    local -A taken=()
    for entry in "$book"/*_*; do
        if look_at "$entry" && [[ $state =~ RUNNING|PENDING ]]; then taken[$host]=$((${taken[$host]:-0} + cpus)); fi
    done
    for index in "${!allocation_hosts[@]}"; do
        used[index]=${taken[${allocation_hosts[index]}]:-0}
        free[index]=$((allocation_room[index] - used[index]))
    done
    while [ ${#hosts[@]} -lt "$1" ]; do
        best=-1
        for index in "${!allocation_hosts[@]}"; do
            if ((free[index] < $2)); then continue; fi
            if ((best < 0 || used[index] < used[best] || (used[index] == used[best] && free[index] > free[best]))); then
                best=$index
            fi
        done
        if ((best < 0)); then return 1; fi
        ((used[best] += $2, free[best] -= $2))
        hosts+=("${allocation_hosts[best]}")
    done
}

start() {
    local kind=$1 name=$2 log=$3 tasks=$4 cpus=$5 hosts=() id=$first_id task entry srun
    shift 5
    # The first node's room leaves out the CPUs of scheduler and clients.
    if [ "$cpus" -gt 0 ] && ! choose_hosts "$tasks" "$cpus"; then
        echo "allocation $allocation has no node with $cpus free CPUs" >&2
        return 1
    fi
    mkdir -p "$book" || return
    while [ -e "$book/${id}_0" ]; do ((id++)); done
    for ((task = 0; task < tasks; task++)); do
        entry=$book/${id}_$task host=${hosts[task]:-${allocation_hosts[0]:-}}
        # With --overlap it starts though the calling shell is itself a step that holds all of the CPUs.
        srun=(srun "--jobid=$allocation" "--nodelist=$host" "--job-name=$name" --nodes=1 --ntasks=1 --overlap --whole
            --mpi=none --input=none --export=ALL --propagate=NONE)
        if [ "$kind" = process ]; then srun=() host=$HOSTNAME; fi
        mkdir "$entry" && echo "$now" >"$entry/beat" && echo "$name|$host|$cpus" >"$entry/job" || return
        # shellcheck disable=SC2016
        (cd "$run" && exec setsid --fork bash -c '"${@:2}"; [ -e "$1/state" ] || echo FAILED >"$1/state"' - "$entry" \
            "${srun[@]}" bash "$0" "$run" supervise "$entry" "$@") </dev/null >>"$run/logs/${log//%a/$task}" 2>&1
    done
    echo "$id"
}

# supervise FOLDER SCRIPT ARGUMENT...: does for one job what slurmd would.
supervise() {
    local entry=$1 ending='' signalled='' job beat=0
    export SLURM_ARRAY_TASK_ID=${entry##*_}
    trap 'ending=CANCELLED' TERM
    echo "${SLURM_STEP_ID:-}" >"$entry/step"
    set -m
    bash "${@:2}" &
    job=$!
    set +m
    exec 7<> <(:)
    while kill -0 $job 2>/dev/null; do
        printf -v now '%(%s)T' -1
        if [ $((now - beat)) -ge 10 ]; then echo $((beat = now)) >"$entry/beat"; fi
        : <"$entry"
        if [ -e "$entry/cancel" ]; then ending=CANCELLED; elif [ "$now" -ge "$deadline" ]; then ending=TIMEOUT; fi
        if [ -n "$ending" ] && [ -z "$signalled" ]; then
            signalled=$now
            kill -CONT -$job && kill -TERM -$job
        elif [ $((now - ${signalled:-$now})) -gt $kill_wait ]; then
            kill -KILL -$job
        fi
        read -r -t 0.5 -u 7
    done 2>/dev/null
    if wait $job; then echo "${ending:-COMPLETED}"; else echo "${ending:-FAILED}"; fi >"$entry/ended"
    mv "$entry/ended" "$entry/state"
}

# is_among WORD OTHER...
is_among() {
    local other
    for other in "${@:2}"; do
        if [ "$1" = "$other" ]; then return; fi
    done
    return 1
}

list() {
    local entry id left=$((deadline > now ? deadline - now : 0))
    printf -v left '%d-%02d:%02d:%02d' $((left / 86400)) $((left / 3600 % 24)) $((left / 60 % 60)) $((left % 60))
    for entry in "$book"/*_*; do
        id=${entry##*/}
        if look_at "$entry" && is_among "$name" "$@"; then echo "${id%_*}|${id#*_}|$state|$left|N/A|$host|$name|None"; fi
    done
}

cancel() {
    local entry id step doomed=() until=$((SECONDS + 10))
    for entry in "$book"/*_*; do
        id=${entry##*/}
        if ! look_at "$entry" || [ -e "$entry/state" ]; then continue; fi
        if is_among "$name" "$@" || is_among "$id" "$@" || is_among "${id%_*}" "$@"; then doomed+=("$entry"); fi
    done
    for entry in "${doomed[@]}"; do : >"$entry/cancel"; done
    for entry in "${doomed[@]}"; do
        while [ ! -e "$entry/state" ] && [ $SECONDS -lt $until ]; do sleep 0.1 && : <"$entry"; done
        if [ ! -e "$entry/state" ] && read -r step 2>/dev/null <"$entry/step" && [ -n "$step" ] && [ -n "$allocation" ]; then
            "${cancel_step[@]}" "$allocation.$step" # It is frozen.
            echo CANCELLED >"$entry/state"
        fi
    done
}

case $verb in
start | list | cancel | supervise) "$verb" "$@" ;;
esac
