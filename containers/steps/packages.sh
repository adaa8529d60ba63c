#!/bin/bash
# packages.sh MICROMAMBA LOCKS PREFIX: makes an environment from a folder of lock files.
set -euo pipefail
micromamba=$1 locks=$2 prefix=$3
conda_lock=$locks/conda-$(uname -m).lock
create=("$micromamba" create --yes --quiet --no-pyc --always-copy --prefix "$prefix" --override-channels --channel conda-forge)

if [ -e "$conda_lock" ]; then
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

echo "ibstack-step: Installing Dask and its libraries"
"$prefix/bin/python" -I -m pip install --no-deps --require-hashes --no-compile --no-cache-dir --progress-bar off \
    --root-user-action ignore --disable-pip-version-check --requirement "$locks/pip.lock" 2>&1
# libucxx.so names libucp.so.0 with no path, and must get the one that has verbs.
for folder in "$prefix"/lib/python3.[0-9][0-9]/site-packages/libucxx/lib64; do
    if [ -d "$folder" ]; then ln -sfr "$prefix"/lib/{libucp.so.0,libstdc++.so.6,libgcc_s.so.1} "$folder/"; fi
done
