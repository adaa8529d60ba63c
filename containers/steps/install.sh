#!/bin/bash
# Runs in %post. Installs the locked packages of containers/FLAVOUR and ibstack's runtime.
set -euo pipefail
flavour=$1
source_dir=/opt/ibstack-build
steps=$source_dir/containers/steps
locks=$source_dir/containers/$flavour
# rdma-core has its prefix built in, so the packages go straight to their final path.
prefix=/opt/ibstack
export HOME=$source_dir/home TMPDIR=$source_dir/tmp LANG=C.UTF-8
mkdir -p "$HOME" "$TMPDIR"
umask 022

step() { echo "ibstack-step: $*"; }

# The site's proxy, mirrors and CA are mounted for the build only.
# shellcheck source=/dev/null
if [ -e /mnt/site.sh ]; then . /mnt/site.sh; fi

step "Installing Python, rdma-core and UCX"
if [ -e "$prefix" ]; then rm -rf "$prefix"; fi # the base may be an older ibstack image
bash "$steps/packages.sh" "$source_dir/containers/micromamba" "$locks" "$prefix"

step "Installing ibstack's runtime"
python=$prefix/bin/python
"$python" -I "$steps/install_runtime.py" "$source_dir/ibstack"
install -D -m 644 "$steps/environment.sh" "$prefix/etc/environment.sh"

step "Trimming and byte-compiling"
site_packages=$("$python" -I -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
rm -rf "$site_packages"/{pandas,pyarrow}/tests "$site_packages"/{libucxx,pyarrow}/include \
    "$site_packages"/bokeh/server/static/{lib,js/lib} "$prefix"/share/{doc,info,man} /usr/share/{doc,info,locale,man}/*
find "$prefix" -name '*.a' -delete
# Unchecked hashes spare a stat of every source file at import; the image cannot change.
"$python" -I -m compileall -qq -f -j 0 --invalidation-mode unchecked-hash "$(dirname "$site_packages")" || true

step "Writing the manifest"
# The base's labels and sources name the site's mirror.
rm -rf /.singularity.d/{labels.json,bootstrap_history} /etc/apt/sources.list /var/log/bootstrap.log \
    /var/lib/apt/lists/*_* /var/cache/apt/archives/*.deb
"$python" -I -m ibstack.runtime.describe_image "$flavour" "$source_dir/containers/recipe" \
    >>"${APPTAINER_LABELS:-$SINGULARITY_LABELS}"

cd /
rm -rf "$source_dir"
chmod -R a+rX "$prefix"
# An account with no subuid entry can extend an image only if root owns every file.
find / -xdev \( -path /mnt -o -path /tmp -o -path /var/tmp -o -path /dev -o -path /proc -o -path /sys \
    -o -path /etc/hosts -o -path /etc/resolv.conf \) -prune -o \( ! -uid 0 -o ! -gid 0 \) -exec chown -h 0:0 {} +
