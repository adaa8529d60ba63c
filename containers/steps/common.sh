# shellcheck shell=bash
# What install.sh and extend.sh share. Both run in %post.
set -euo pipefail
source_dir=/opt/ibstack-build
steps=$source_dir/containers/steps
micromamba=$source_dir/containers/micromamba
# rdma-core has its prefix built in, so the packages go straight to their final path.
prefix=/opt/ibstack
python=$prefix/bin/python
export HOME=$source_dir/home TMPDIR=$source_dir/tmp LANG=C.UTF-8 PATH=/usr/sbin:/usr/bin:/sbin:/bin
export PIP_NO_CACHE_DIR=1 PIP_PROGRESS_BAR=off PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1
mkdir -p "$HOME" "$TMPDIR"
umask 022
touch "$source_dir/started"

# The site's proxy, mirrors and CA are mounted for the build only.
# shellcheck source=/dev/null
if [ -e /mnt/site.sh ]; then . /mnt/site.sh; fi

step() { echo "ibstack-step: $*"; }

fail() {
    echo "ERROR: $*" >&2
    exit 1
}

if [ ! -x "$micromamba" ]; then fail "containers/micromamba is missing: copy that program there before a build by hand."; fi

# finish FLAVOUR: adds ibstack's stub and the manifest, and removes what only the build needed. An extension gives "".
finish() {
    step "Installing ibstack's stub, and byte-compiling"
    PYTHONPATH=$source_dir "$python" -P -s -B "$steps/install_stub.py"
    install -D -m 644 "$steps/environment.sh" "$prefix/etc/environment.sh"
    # Unchecked hashes spare a stat of every source file at import; the image cannot change.
    find "$prefix"/lib/python3.[0-9][0-9] -name '*.py' -cnewer "$source_dir/started" -print0 |
        xargs -0 -r -n 400 -P "$(($(nproc) < 16 ? $(nproc) : 16))" \
            "$python" -I -B -m compileall -qq -f --invalidation-mode unchecked-hash || true

    step "Writing the manifest"
    # The base's labels and sources name the site's mirror.
    rm -rf /.singularity.d/{labels.json,bootstrap_history} /etc/apt/sources.list /var/log/{bootstrap.log,apt/*} \
        /var/lib/apt/lists/*_* /var/cache/apt/{archives/*.deb,*.bin}
    "$python" -I "$steps/forget_mirrors.py"
    "$python" -I "$steps/describe_image.py" "$source_dir" "$1" >>"${APPTAINER_LABELS:-$SINGULARITY_LABELS}"

    cd /
    rm -rf "$source_dir"
    chmod -R a+rX "$prefix"
    # An account with no subuid entry can extend an image only if root owns every file.
    find / -xdev \( -path /mnt -o -path /tmp -o -path /var/tmp -o -path /dev -o -path /proc -o -path /sys \
        -o -path /etc/hosts -o -path /etc/resolv.conf \) -prune -o \( ! -uid 0 -o ! -gid 0 \) -exec chown -h 0:0 {} +
}
