#!/bin/bash
# Runs in %post on an ibstack image. Installs what additions/ lists, and keeps the verbs stack and Dask as they are.
# shellcheck source=containers/steps/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=containers/steps/ofed.sh
source "$steps/ofed.sh"
cd "$source_dir/additions"
if [ ! -e "$prefix/manifest.json" ]; then fail "the base is not an ibstack image."; fi
# The base's labels may have set these, and a project's build needs the image's Python.
unset PYTHONPATH PYTHONHOME
PATH=$prefix/bin:$PATH

pip() { "$python" -I -m pip "$@" 2>&1; }
# installing FILE COMMAND...: with --loosen, it gives up pins of that file until the command succeeds.
installing() {
    if [ -e loosen ]; then "$python" -I "$steps/loosen.py" "$@"; else "${@:2}" 2>&1; fi
}
installed() { "$python" -I -m pip list --format=freeze | grep -iE "^($1)==" || true; }

conda_remove() {
    local name
    for name; do
        if compgen -G "$prefix/conda-meta/$name-[0-9]*.json" >/dev/null; then
            "$micromamba" remove --yes --force --prefix "$prefix" "$name"
        fi
    done
}

apt_install() {
    local options=(--quiet --yes -o APT::Sandbox::User=root -o Acquire::Languages=none -o Dpkg::Use-Pty=0) release
    if [ -e /mnt/apt.conf ]; then options+=(--config-file /mnt/apt.conf); fi
    release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    if [ -n "${IBSTACK_DEBIAN_MIRROR:-}" ] && grep -qx ID=debian /etc/os-release; then
        echo "deb $IBSTACK_DEBIAN_MIRROR $release main" >"$TMPDIR/sources.list"
        options+=(-o "Dir::Etc::SourceList=$TMPDIR/sources.list" -o Dir::Etc::SourceParts=-)
    elif ! grep -rqsE '^(deb|URIs:) ' /etc/apt/sources.list /etc/apt/sources.list.d; then
        fail "no Debian mirror is known: set build.debian_mirror."
    fi
    PATH=${PATH#*:} apt-get "${options[@]}" -o APT::Update::Error-Mode=any update
    local fakeroot=() unpacked=$TMPDIR/fakeroot
    # With no subuid entry there is no account but root, and packages give files to others. The host's fakeroot may
    # need another glibc, so this takes Debian's, for the length of the build.
    if [ "$(awk '{ ids += $3 } END { print ids }' /proc/self/uid_map)" = 1 ]; then
        mkdir -p "$unpacked"
        (cd "$unpacked" && apt-get "${options[@]}" download fakeroot libfakeroot && for file in *.deb; do dpkg -x "$file" .; done)
        fakeroot=(env FAKEROOTDONTTRYCHOWN=1 "$unpacked/usr/bin/fakeroot-sysv" --faked "$unpacked/usr/bin/faked-sysv"
            --lib "$unpacked"/usr/lib/*/libfakeroot/libfakeroot-sysv.so --)
    fi
    PATH=${PATH#*:} DEBIAN_FRONTEND=noninteractive "${fakeroot[@]}" \
        apt-get "${options[@]}" install --no-install-recommends -- "$@"
}

add_conda_packages() {
    local channels=(--channel conda-forge) channel record
    if [ -e channels.txt ]; then while read -r channel; do channels+=(--channel "$channel"); done <channels.txt; fi
    wanted=()
    # As requests, not pins: micromamba passes over a request that a pin contradicts, and reports success.
    for record in "$prefix"/conda-meta/{python,ucx,rdma-core}-[0-9]*.json; do
        # Another release of the same Python keeps the packages that pip has installed.
        if [[ $record = */python-* ]] && grep -qE "^python *=+ *$("$python" -V | grep -oE '3\.[0-9]+')\." conda.txt; then
            wanted+=("python=$("$python" -V | grep -oE '3\.[0-9]+')")
        elif [ -e "$record" ]; then wanted+=("$(basename "$record" | sed -E 's/-([0-9][^-]*)-[^-]*$/==\1/')"); fi
    done
    "$python" -I "$steps/one_owner.py" before "$TMPDIR/pip-files.json"
    installing conda.txt "$micromamba" install --yes --no-pyc --always-copy --prefix "$prefix" --override-channels \
        "${channels[@]}" "${wanted[@]}" --file conda.txt
    "$python" -I "$steps/one_owner.py" after "$TMPDIR/pip-files.json"
    # conda-forge may lack the image's Dask. If a dependency brought another, pip puts the right one back.
    conda_remove dask dask-core distributed
    if [ -e "$ofed_record" ]; then remove_conda_stack; fi
}

add_environments_packages() {
    local version source alone=("$python" -I -m pip install --no-compile --no-deps)
    touch exact.txt sources.txt
    if [ -s exact.txt ]; then installing exact.txt "${alone[@]}" --requirement exact.txt; fi
    # A copy has no .git to take its version from.
    while read -r version source; do
        SETUPTOOLS_SCM_PRETEND_VERSION=$version "${alone[@]}" --force-reinstall "$source" 2>&1 </dev/null
    done <sources.txt
    # What the runtime needs beside them has to fit these versions.
    installed "$(paste -sd'|' keep.txt | sed 's/-/[-_.]/g')" >>"$TMPDIR/held.txt"
}

# PyArrow needs a NumPy of some age, and does not declare it. Unless the user chose its version, an older one will do.
fit_pyarrow() {
    local major
    if grep -qsE '^pyarrow([^-_[:alnum:]]|$)' keep.txt pip.txt conda.txt; then return; fi
    major=$(installed pyarrow | grep -oE '[0-9]+' | head -n 1)
    while [ "$major" -gt 16 ] && ! "$python" -I -c 'import pyarrow' 2>/dev/null; do
        pip install --no-compile --no-deps --only-binary :all: "pyarrow<$((major--))"
    done
}

add_pip_packages() {
    local file install=(install --no-compile --constraint "$TMPDIR/held.txt")
    # pip takes no requirement without a hash beside those that have one.
    for file in hashed-*.txt; do
        if [ -e "$file" ]; then pip "${install[@]}" --requirement "$file"; fi
    done
    if [ -e keep.txt ]; then add_environments_packages; fi
    touch pip.txt
    # Naming the runtime's packages makes pip honour what they need.
    installing pip.txt "$python" -I -m pip "${install[@]}" --requirement pip.txt dask distributed bokeh cryptography pandas pyarrow
    fit_pyarrow
    # pip would pass over a wheel whose version is installed, though its code has changed.
    for file in local/*/*.whl; do
        if [ -e "$file" ]; then pip "${install[@]}" --force-reinstall --no-deps "$file"; fi
    done
    for file in $(installed 'libucx-cu[0-9]+' | cut -d= -f1); do
        step "Leaving out $file, whose UCX has no verbs"
        pip uninstall --yes "$file"
    done
}

stack_checksums() {
    find "$prefix/lib" /usr/lib -maxdepth 3 -regextype posix-extended \
        -regex '.*/lib(uc[mpst](_[a-z0-9_]+)?|ibverbs|rdmacm|mlx5(-rdmav[0-9]+)?)\.so.*' \
        -path "$(if [ -e "$ofed_record" ]; then echo '*'; else echo "$prefix/*"; fi)" -print0 | sort -z | xargs -0 -r sha256sum
}

if [ -d ofed ]; then
    step "Replacing verbs and UCX with the bundle's"
    install_ofed ofed
fi
stack_checksums >"$TMPDIR/stack"

if [ -s apt.txt ]; then
    step "Adding Debian packages"
    mapfile -t wanted <apt.txt
    apt_install "${wanted[@]}"
fi

installed 'dask-cuda|(lib)?rmm-cu[0-9]+|(lib|distributed.)?ucxx-cu[0-9]+|ibstack' >"$TMPDIR/held.txt"
if [ -s dask.txt ]; then
    step "Installing Dask $(<dask.txt)"
    wanted=("dask==$(<dask.txt)" "distributed==$(<dask.txt)")
    # Those releases came before pandas 3, and declare no upper bound.
    if [[ $(<dask.txt) == 2025.* ]]; then wanted+=('pandas<3'); fi
    pip install --no-compile --constraint "$TMPDIR/held.txt" "${wanted[@]}"
    # Only a scheduler that awaits its dashboard's end can close with a later Bokeh.
    if ! grep -q stop_async "$prefix"/lib/python3.[0-9][0-9]/site-packages/distributed/node.py; then
        pip install --no-compile 'bokeh<3.10'
    fi
fi
installed 'dask|distributed' >>"$TMPDIR/held.txt"

if [ -s conda.txt ]; then
    step "Adding conda packages"
    add_conda_packages
fi
if [ -s pip.txt ] || [ -s conda.txt ] || [ -e hashed-0.txt ]; then
    step "Adding Python packages"
    add_pip_packages
fi

if [ -e loosen ]; then "$python" -I "$steps/loosen.py"; fi
replaced=$(stack_checksums | sort - "$TMPDIR/stack" | uniq -u | awk '{print $2}' | sort -u | xargs)
if [ -n "$replaced" ]; then fail "a package has replaced files of the image's UCX or rdma-core: $replaced"; fi
finish ""
