# shellcheck shell=bash
# What the job scripts share. They are the only part of a run that calls Slurm: the image has none.
# Needs $run, the run directory, whose slurm/settings.sh holds every value that depends on the run.

started=$(date +%s.%N)
host=${SLURMD_NODENAME:-$HOSTNAME}
export IBSTACK_JOB_STARTED=$started IBSTACK_HOST=$host
stage=prologue scratch='' start_folder='' cancelled=false runtime_pid='' disk_full=false
# shellcheck source=slurm/settings.example.sh
source "${run:?}/slurm/settings.sh"
# shellcheck source=slurm/container.sh
source "$run/slurm/container.sh"

echo "Job ${SLURM_JOB_ID:-(local)} starts on $host"

# NFS remembers for up to a minute that a name is missing. Opening the folder makes it ask the server.
has() { : 2>/dev/null <"$run"; [ -e "$run/$1" ]; }

oom_kills() { sed -n 's/^oom_kill //p' /proc/vmstat; }

say() { echo "ibstack: $*" >&2; }

# Jobs that this one submits must inherit neither its shape from Slurm nor what its prologue sets.
slurm_environment=()
for name in $(compgen -e); do
    if [[ $name =~ ^($slurm_needs)$ || ! $name =~ ^($not_for_slurm)$ ]]; then slurm_environment+=("$name=${!name}"); fi
done

call_slurm() (
    trap - EXIT TERM
    for name in $(compgen -e); do export -n "${name?}"; done
    export "${slurm_environment[@]}"
    exec timeout 120 "$@" </dev/null 3>&- 4>&-
)

# publish FILE TEXT: the first writer wins, and readers see all of it or nothing. Unlike bash, cat
# notices a write that fails only as the file is closed, as over a quota on NFS.
publish() {
    local partial=${1%/*}/.$host.$$.part
    if printf '%s\n' "$2" | cat >"$partial"; then
        ln "$partial" "$1" || mv -n "$partial" "$1" # Some BeeGFS and FUSE mounts have no hard links.
    else
        disk_full=true
    fi 2>/dev/null
    rm -f "$partial"
}

# end_run STATE CODE REASON [LOG]. The reserve holds room for this on a full disk.
end_run() {
    local reason=$3 _
    rm -f "$run/variables.json"
    for _ in first again; do
        if has end.json; then return; fi
        publish "$run/end.json" "{\"state\": \"$1\", \"reason_code\": \"$2\", \"reason\": \"$reason\", \"log\": \"${4:-}\", \"time\": $(date +%s)}"
        if $disk_full; then
            rm -f "$run/reserve"
            reason="$3, and the run directory's disk is full or over quota"
        fi
    done
}

# For the TERM trap. It cannot leave the work to the EXIT trap: that may have just begun, and an exit would cut it off.
finish_cancelled() {
    trap - EXIT
    cancelled=true
    (exit "$1")
    finish
    exit "$1"
}

# For the EXIT trap. Slurm signals a job's processes in any order, so the runtime's death may be known first.
await_cancellation() {
    trap 'cancelled=true' TERM
    if [ "$1" != 0 ] && ! $cancelled; then sleep 0.3; fi
    trap '' TERM
    if [[ $1 = 13[57] && $stage = container && $(oom_kills) != "$oom_kills_before" ]] && ! $cancelled; then stage=oom; fi
}

record_exit() {
    publish "$run/exits/$1.json" "{\"status\": $2, \"stage\": \"$stage\", \"cancelled\": $cancelled, \"host\": \"$host\"}"
}

# has_jobs STATES LISTING: whether the lines of a list command show a job in one of these states.
has_jobs() { grep -qE "^[0-9]+\|[^|]*\|($1)\|" <<<"$2"; }

# Keeps trying while slurmctld is down, for two minutes in all: the job holds its node meanwhile.
call_slurm_with_retries() {
    until call_slurm "$@"; do
        case $? in 126 | 127) return 1 ;; esac
        : "${retry_until:=$((SECONDS + 120))}"
        if [ $SECONDS -ge "$retry_until" ]; then return 1; fi
        sleep 2
    done
}

# Expands $NAME and ${NAME} and nothing else. Fails if one is unset.
expand() {
    local rest=$1 done='' name
    while [[ $rest =~ ^([^$]*)\$(\{([A-Za-z_][A-Za-z0-9_]*)\}|([A-Za-z_][A-Za-z0-9_]*))(.*)$ ]]; do
        name=${BASH_REMATCH[3]}${BASH_REMATCH[4]}
        if [ -z "${!name:-}" ]; then
            say "the scratch folder $1 needs \$$name, which is not set on $host"
            return 1
        fi
        done+=${BASH_REMATCH[1]}${!name} rest=${BASH_REMATCH[5]}
    done
    printf '%s' "$done$rest"
}

# Other accounts could swap the job's folder there, with the code that it holds.
is_open_to_all() {
    local folder
    folder=$(realpath "$1")
    while [ "$folder" ]; do
        if [[ $(stat -c %A "$folder") = d???????w[x-] ]]; then
            say "every account can write to $folder on $host, and it has no sticky bit: set \`scratch\` to another folder"
            return
        fi
        folder=${folder%/*}
    done
    return 1
}

# before_prologue FOLDER
before_prologue() {
    if ! cd "$1"; then
        say "the working folder $1 is not on $host"
        exit 1
    fi
    path_before=$PATH
    ulimit -Sc 0 # Or each worker that crashes leaves a core file on the shared file system. The prologue can raise it.
    unset "${thread_counts[@]}"
    # The prologue shares this shell, and a start-up file may use any of these names, or change an option.
    local name declaration
    _ibstack_state=$(declare -f; trap -p; set +o; shopt -p; declare -p IFS | sed 1s/--/-g/)
    for name in $(compgen -v | grep '^[a-z]'); do
        declaration=$(declare -p "$name" 2>/dev/null) || continue
        _ibstack_state+=$'\n'"unset $name; declare -g ${declaration#declare }"
    done
    # Bash puts this trap back when a function that has removed it returns, so it looks at a variable.
    _ibstack_in_prologue=true
    trap '_ibstack_judge_failure $? "$BASH_COMMAND" "${BASH_SOURCE[0]}"' ERR
}

# As in a plain job, what fails inside a sourced file does not count, and neither does that file's status.
_ibstack_judge_failure() {
    local status=$1 command=$2
    if ! $_ibstack_in_prologue || [[ $3 != */slurm/prologue.sh ]]; then return; fi
    if [[ $command =~ ^(source|\.)\  ]] && eval "set -- $command" && [ -r "${2:-}" ]; then return; fi
    eval "$_ibstack_state"
    say "the prologue failed on $host"
    exit "$status"
}

after_prologue() {
    _ibstack_in_prologue=false
    set +aeu
    unset IFS
    keep_variables
    # shellcheck disable=SC2046
    unset -f $(compgen -A function)
    eval "$_ibstack_state"
    local root
    if [ ! . -ef "$workdir" ]; then start_folder=$(pwd -P); fi
    PATH=$PATH:$path_before # /etc/profile starts it anew, and Apptainer needs its helpers.
    oom_kills_before=$(oom_kills)
    stage=scratch
    root=$(TMPDIR=${TMPDIR:-/tmp} expand "$scratch_root") && mkdir -p "$root" && ! is_open_to_all "$root" || exit 1
    # Named before it is made, so that a job that is cancelled just then still removes it.
    scratch=$(mktemp -u "$root/ibstack.XXXXXXXX") && mkdir -m 700 "$scratch" || exit 1
    stage=container
    if $copy_image; then
        cp "$image" "$scratch/image.sif" || exit 1
        image=$scratch/image.sif
    fi
    if ! check_image; then
        stage=signature
        exit 1
    fi
}

# A role writes its output through this. So a full disk loses lines but fails no task, and a line that looks like Slurm's
# own word on the job's end is marked as a task's.
copy_output() {
    trap '' TERM
    exec 4>&- 5>&-
    until LC_ALL=C stdbuf -oL sed "/\*\*\* JOB /s/^/$printed_mark/" 2>/dev/null; do
        if [ $? != 4 ]; then exec cat; fi # It was no failed write: sed itself cannot run.
    done
}

# Starts the runtime. It reads lines from descriptor 3, and ends when that closes; it answers on 4.
start_runtime() {
    mkfifo "$scratch/to-runtime" "$scratch/to-shell" || exit 1
    exec 3<>"$scratch/to-runtime" 4<>"$scratch/to-shell"
    (
        trap - EXIT
        exec <"$scratch/to-runtime" 3>&-
        exec > >(copy_output) 2>&1
        trap 'kill $! 2>/dev/null' TERM
        start_role "$@" <&0 4>&- 5>&- &
        wait $! 2>/dev/null
        status=$?
        if kill -0 $! 2>/dev/null; then wait $! 2>/dev/null; fi
        echo "exit $status" >&4
        # The script itself was killed, and could not tidy up.
        if ! kill -0 $$ 2>/dev/null; then clear_container; fi
        exit $status
    ) &
    runtime_pid=$!
}

runtime_is_running() { [ -n "$runtime_pid" ] && kill -0 "$runtime_pid" 2>/dev/null; }

# Prints a file in /proc for each process of the role. Only those have the scratch folder mounted, or as their TMPDIR.
role_processes() {
    if [ ${#apptainer[@]} = 0 ]; then
        grep -lszxF "TMPDIR=$scratch" /proc/[0-9]*/environ
    elif ! grep -qsF "/${scratch##*/} " /proc/self/mountinfo; then
        grep -lsF "/${scratch##*/} " /proc/[0-9]*/mountinfo
    fi
}

# Slurm without cgroups loses a process that has left its parent.
clear_container() {
    local pids _
    for _ in 1 2 3 4; do
        pids=$(role_processes | cut -d/ -f3)
        # A container that is still starting is not among them, and may write there until the next look.
        if [ -z "$pids" ] && rm -rf "$scratch" 2>/dev/null; then return; fi
        # shellcheck disable=SC2086
        kill -KILL $pids 2>/dev/null
        sleep 0.05
    done
    rm -rf "$scratch"
}

remove_scratch() {
    local _
    exec 3>&-
    # A runtime that is still there could write to the folder again.
    if runtime_is_running; then kill "$runtime_pid"; fi
    for _ in {1..10}; do
        if runtime_is_running; then sleep 0.1; fi
    done
    if [ -n "$scratch" ]; then clear_container; fi
}
