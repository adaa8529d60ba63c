# shellcheck shell=bash
# What the job scripts share. They are the only part of a run that calls Slurm: the image has none.
# Needs $run, the run directory, whose slurm/settings.sh holds every value that depends on the run.

started=$(date +%s.%N)
host=${SLURMD_NODENAME:-$HOSTNAME}
stage=prologue scratch='' cancelled=false
# shellcheck source=slurm/settings.example.sh
source "${run:?}/slurm/settings.sh"

echo "Job ${SLURM_JOB_ID:-} starts on $host"

say() { echo "ibstack: $*" >&2; }

# Slurm's variables for this job would leak into the next one.
call_slurm() (
    trap - EXIT TERM
    for name in $(compgen -e); do
        case $name in SLURM_CONF | SLURM_CONF_SERVER | SLURM_JWT) ;; SLURM* | SBATCH_* | SQUEUE_* | SCANCEL_*) unset "$name" ;; esac
    done
    exec timeout 120 "$@" </dev/null 3>&- 4>&-
)

# publish FILE TEXT: the first writer wins, and readers see all of it or nothing.
publish() {
    local partial=${1%/*}/.$host.$$.part
    if printf '%s\n' "$2" >"$partial"; then ln "$partial" "$1" 2>/dev/null; fi
    rm -f "$partial"
}

end_run() { publish "$run/end.json" "{\"state\": \"$1\", \"reason\": \"$2\", \"log\": \"${3:-}\", \"time\": $(date +%s)}"; }

record_exit() {
    publish "$run/exits/$1.json" "{\"status\": $2, \"stage\": \"$stage\", \"cancelled\": $cancelled, \"host\": \"$host\"}"
}

# True only if Slurm answers and has no such job.
scheduler_is_gone() {
    local jobs
    jobs=$(call_slurm "${list_scheduler[@]}") && [ -z "$jobs" ]
}

# Keeps trying while slurmctld is down.
insist() {
    local _
    for _ in {1..30}; do
        if call_slurm "$@"; then return; fi
        sleep 5
    done
    return 1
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

before_prologue() {
    if ! cd "$workdir"; then
        say "the folder that the run was submitted from is not on $host"
        exit 1
    fi
    environment_before=$(env -0 | base64)
    trap 'say "the prologue failed on $host"; exit 1' ERR
}

after_prologue() {
    trap - ERR
    set +eu
    stage=scratch
    local root
    root=$(TMPDIR=${TMPDIR:-/tmp} expand "$scratch_root") && mkdir -p "$root" && scratch=$(mktemp -d "$root/ibstack.XXXXXX") || exit 1
    # The container starts with a clean environment, and takes from these what it needs.
    base64 -d <<<"$environment_before" >"$scratch/environment.before"
    IBSTACK_JOB_STARTED=$started IBSTACK_HOST=$host env -0 >"$scratch/environment"
    stage=container
    if $copy_image; then
        cp "$image" "$scratch/image.sif" || exit 1
        image=$scratch/image.sif
    fi
    if [ ! -x "${container[0]}" ]; then container[0]=${container[0]##*/}; fi
    case $scratch in
    *[:,]*) container+=(--mount "type=bind,\"source=$scratch\",\"destination=$scratch\"") ;;
    *) container+=(--bind "$scratch") ;;
    esac
    # Bound without --contain, the devices would be nodev and could not be opened.
    if $contain && [ -d /dev/infiniband ]; then container+=(--bind /dev/infiniband); fi
    if [ -n "${CUDA_VISIBLE_DEVICES:-}" ] && $gpu_image; then container+=(--nv); fi
}

# Starts the runtime. It reads lines from descriptor 3, and ends when that closes; it answers on 4.
start_runtime() {
    mkfifo "$scratch/to-runtime" "$scratch/to-shell" || exit 1
    exec 3<>"$scratch/to-runtime" 4<>"$scratch/to-shell"
    (
        trap - EXIT TERM
        exec 3>&-
        "${container[@]}" "$image" "$python" -I -m ibstack.runtime "$1" "$run" "$scratch" "${@:2}" <"$scratch/to-runtime" 4>&-
        echo "exit $?" >&4
    ) &
}

remove_scratch() {
    exec 3>&-
    if [ -n "$scratch" ]; then rm -rf "$scratch"; fi
}
