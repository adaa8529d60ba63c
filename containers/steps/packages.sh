#!/bin/bash
# packages.sh MICROMAMBA LOCKS PREFIX [PYTHON]: makes an environment from a folder of lock files.
# With another Python than the locked one, it keeps as much of the locks as that Python allows.
set -euo pipefail
micromamba=$1 locks=$2 prefix=$3 other_python=${4:-}
conda_lock=$locks/conda-$(uname -m).lock
# Not --quiet, which also hides why a request cannot be met.
create=("$micromamba" create --yes --no-pyc --always-copy --prefix "$prefix" --override-channels --channel conda-forge)
install=("$prefix/bin/python" -I -m pip install --no-compile --no-cache-dir --progress-bar off --root-user-action ignore
    --disable-pip-version-check)

if [ -n "$other_python" ]; then
    mapfile -t pins < <(grep -vE '^(#|python=|$)' "$locks/conda.in"; grep -soE '^(ucx|rdma-core)=\S+' "$conda_lock")
    "${create[@]}" "python=$other_python" "${pins[@]}"
elif [ -e "$conda_lock" ]; then
    mapfile -t pins < <(awk '!/^#/ {print $1}' "$conda_lock")
    "${create[@]}" "${pins[@]}"
    while read -r pin hash; do
        if ! grep -q "\"sha256\": \"${hash#sha256:}\"" "$prefix/conda-meta/${pin//=/-}.json"; then
            echo "ERROR: $pin does not have the hash in $(basename "$conda_lock")" >&2
            exit 1
        fi
    done < <(grep -v '^#' "$conda_lock")
else
    echo "WARNING: no conda lock for $(uname -m); taking the newest versions" >&2
    "${create[@]}" --file "$locks/conda.in"
fi

# install_keeping NAMES ARGUMENT...: holds the packages that match NAMES to their locked versions.
install_keeping() {
    local held=$prefix/held.txt status=0
    grep -oE "^($1)==\S+" "$locks/pip.lock" >"$held" || true
    "${install[@]}" --only-binary :all: --constraint "$held" "${@:2}" 2>&1 || status=$?
    rm "$held"
    return $status
}

echo "ibstack-step: Installing Dask and its libraries"
if [ -z "$other_python" ]; then
    "${install[@]}" --no-deps --require-hashes --requirement "$locks/pip.lock" 2>&1
else
    install_keeping '[a-z0-9_.-]+' --requirement "$locks/pip.in" || {
        echo "ibstack-step: Some locked versions lack Python $other_python; taking the newest that have it"
        install_keeping 'dask|distributed' --requirement "$locks/pip.in" || install_keeping none --requirement "$locks/pip.in"
    }
    install_keeping '[a-z0-9_.-]+' --no-deps --requirement "$locks/pip-no-deps.in" ||
        echo "ibstack-step: Leaving out ucxx, which lacks Python $other_python"
fi
# libucxx.so names libucp.so.0 with no path, and must get the one that has verbs.
for folder in "$prefix"/lib/python3.[0-9][0-9]/site-packages/libucxx/lib64; do
    if [ -d "$folder" ]; then ln -sfr "$prefix"/lib/{libucp.so.0,libstdc++.so.6,libgcc_s.so.1} "$folder/"; fi
done
