# shellcheck shell=bash
# Sourced by the other scripts: installs what is missing, under $tools.
repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [ "$(id -u)" = 0 ]; then
    tools=${IBSTACK_TOOLS:-/opt/ibstack-tools} # the lab's accounts cannot enter root's home
    as_root=()
else
    tools=${IBSTACK_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/ibstack-tools}
    as_root=(sudo)
fi
export IBSTACK_TOOLS=$tools PATH=$PATH:/usr/sbin:/sbin
umask 022
mkdir -p "$tools"

say() { printf '\n== %s\n' "$*" >&2; }

has_slurm() { timeout 20 sinfo >/dev/null 2>&1; }

debian_packages() {
    local package missing=()
    for package in "$@"; do
        dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    # debootstrap's mirror and the guest's kernel are looked up in apt's lists.
    if [ ${#missing[@]} = 0 ] && [ -n "$(apt-get indextargets)" ]; then return; fi
    say "Installing ${missing[*]}"
    "${as_root[@]}" apt-get update -qq || true # a broken third-party source is no obstacle
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# ibstack as a user has it: a wheel in $tools/host, on the system's Python, with no Dask.
install_host() {
    local source
    source=$(cd "$repository" && find ibstack slurm containers pyproject.toml -type f ! -name '*.pyc' -exec sha256sum {} + | sort | sha256sum)
    if [ "$(cat "$tools/host/source.stamp" 2>/dev/null)" = "$source" ]; then return; fi
    if [ ! -x "$tools/host/bin/pip" ]; then
        /usr/bin/python3 -c 'import ensurepip' 2>/dev/null || debian_packages python3-venv
        /usr/bin/python3 -m venv "$tools/host"
    fi
    say "Installing ibstack"
    rm -f "$tools/host/source.stamp"
    "$tools/host/bin/pip" install --quiet --disable-pip-version-check "$repository" 2> >(grep -v WARNING >&2)
    echo "$source" >"$tools/host/source.stamp"
}

micromamba_path() {
    "$tools/host/bin/python" -I -c 'import sys, pathlib
from ibstack.host.images.micromamba import find_micromamba
print(find_micromamba(pathlib.Path(sys.argv[1])))' "$tools"
}

# conda_program FOLDER PROGRAM SPEC
conda_program() {
    if [ -x "$tools/$1/bin/$2" ]; then return; fi
    say "Installing $3 from conda-forge"
    "$(micromamba_path)" create --yes --quiet --always-copy --prefix "$tools/$1" --override-channels --channel conda-forge "$3"
}

# The image's own packages, UCX included, and the development tools, in $tools/dev. Only a changed lock starts it anew.
install_dev() {
    local locks additions pip=("$tools/dev/bin/pip" install --quiet --root-user-action ignore)
    if ! command -v shellcheck >/dev/null; then debian_packages shellcheck; fi
    locks=$(cat "$repository"/containers/{cpu/*.lock,cuda13/pip.lock,steps/packages.sh} | sha256sum)
    if [ "$(cat "$tools/dev/locks.stamp" 2>/dev/null)" != "$locks" ]; then
        say "Installing the development environment"
        rm -rf "${tools:?}/dev" "${tools:?}/gpu"
        bash "$repository/containers/steps/packages.sh" "$(micromamba_path)" "$repository/containers/cpu" "$tools/dev" >/dev/null
        # The real packages that run above the stand-ins for a GPU, without dask-cuda's pin of distributed.
        grep -oE '^(cuda-(bindings|core|pathfinder)|cupy-cuda13x|dask-cuda|nvidia-ml-py|(lib)?rmm-cu13|rapids-logger)==[^ ]+' "$repository/containers/cuda13/pip.lock" |
            xargs "${pip[@]}" --no-deps --target "$tools/gpu" 2> >(grep -v WARNING >&2)
        # The lab's accounts cannot write byte code here, and without it importing Dask takes three times as long.
        "$tools/dev/bin/python" -m compileall -qq -j 0 -x /tests/ "$tools"/dev/lib/python3.[0-9][0-9] || true
        echo "$locks" >"$tools/dev/locks.stamp"
    fi
    # Of pyproject.toml, only what comes before the tools' settings is installed.
    additions=$(sed '/^\[tool\./,$d' "$repository/pyproject.toml" | cat - "$repository"/{requirements-dev.txt,ibstack/_version.py} | sha256sum)
    if [ "$(cat "$tools/dev/additions.stamp" 2>/dev/null)" != "$additions" ]; then
        say "Installing the development tools"
        # A plain install, for the entry points. Tests import the checkout's code.
        "${pip[@]}" --requirement "$repository/requirements-dev.txt" "$repository" 2> >(grep -v WARNING >&2)
        rm -rf "$tools"/dev/lib/python3.*/site-packages/ibstack
        echo "$additions" >"$tools/dev/additions.stamp"
    fi
}

install_lab() {
    debian_packages debootstrap fakeroot fuse3 gcc git iproute2 libc6-dev munge procps python3-venv slurm-wlm uidmap
    install_host
    conda_program apptainer apptainer apptainer=1.4
}

install_slow_tools() {
    debian_packages chromium docker-registry fonts-dejavu-core openssh-server skopeo
    conda_program singularityce singularity singularityce
}

# install_slurm SUITE: that Debian's Slurm and MariaDB, unpacked in $tools/debian-SUITE, whose /usr the lab lays over its own.
install_slurm() {
    local root=$tools/debian-$1 mirror package
    debian_packages libmariadb3
    if [ -e "$root/unpacked" ]; then return; fi
    say "Fetching the Slurm of Debian $1"
    mirror=$("$tools/host/bin/python" -I -c 'from ibstack.host.images.proxy_and_mirrors import debian_mirror; print(debian_mirror())')
    rm -rf "$root"
    debootstrap --include=slurmctld,slurmd,slurm-client,slurmdbd,munge,mariadb-server-core,mariadb-client-core,liblua5.1-0 \
        --download-only --variant=minbase "$1" "$root" "$mirror" >/dev/null
    for package in "$root"/var/cache/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root" && rm "$package"; done
    # MariaDB 11.8.9's client library allows slurmdbd no columns in a result, so this machine's serves.
    rm "$root"/usr/lib/*/libmariadb.so.3
    touch "$root/unpacked"
}
