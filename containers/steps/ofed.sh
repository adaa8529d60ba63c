# shellcheck shell=bash disable=SC2154  # common.sh sets the paths
# Makes a vendor's user-space verbs and UCX the image's only stack.
ofed_record=$prefix/etc/ofed-packages.txt

remove_conda_stack() {
    local name
    conda_remove ucx rdma-core libnl
    rm -f "$prefix"/lib/python3.[0-9][0-9]/site-packages/libucxx/lib64/libucp.so.0
    for name in ucx_info ibv_devinfo; do
        if [ -x "/usr/bin/$name" ]; then ln -sf "/usr/bin/$name" "$prefix/bin/"; fi
    done
}

check_glibc() {
    local have needed
    have=$(getconf GNU_LIBC_VERSION | cut -d' ' -f2)
    needed=$(dpkg-deb --field "$1" Depends | sed -nE 's/.*libc6 \(>= ([0-9.]+).*/\1/p')
    if dpkg --compare-versions "${needed:-0}" gt "$have"; then
        fail "$(basename "$1") needs glibc $needed, and this base has $have. Leave out --from and --base, or use an older system's bundle."
    fi
}

# The files go into one package of our own. The vendor's packages would pull in kernel modules and run scripts that
# expect a host, and without a package that provides their names, apt would later overwrite them with Debian's.
install_ofed() {
    local root=$TMPDIR/ofed package name version provides=() names=() module
    mkdir -p "$root/DEBIAN"
    : >"$ofed_record"
    for package in "$1"/*.deb; do
        check_glibc "$package"
        dpkg-deb --extract "$package" "$root"
        name=$(dpkg-deb --field "$package" Package) version=$(dpkg-deb --field "$package" Version)
        echo "$name $version" >>"$ofed_record"
        case $name in
        librdmacm1*) set -- librdmacm1 librdmacm1t64 ;;
        ucx) set -- ucx libucx0 ucx-utils ;;
        *) set -- "$name" ;;
        esac
        for name; do provides+=("$name (= $version)") names+=("$name"); done
    done
    rm -rf "${root:?}/usr/share"
    find "$root" \( -name '*.a' -o -name '*.la' \) -delete
    local IFS=,
    cat >"$root/DEBIAN/control" <<CONTROL
Package: ibstack-ofed
Version: 1
Architecture: $(dpkg --print-architecture)
Maintainer: ibstack
Description: user-space verbs and UCX from a vendor's bundle
Protected: yes
Depends: libnl-3-200, libnl-route-3-200, libnuma1, libgomp1
Provides: ${provides[*]}
Conflicts: ${names[*]}
Replaces: ${names[*]}
CONTROL
    IFS=$' \t\n'
    dpkg-deb --build -Znone --root-owner-group "$root" "$TMPDIR/ibstack-ofed.deb"
    if dpkg --status ibstack-ofed &>/dev/null; then dpkg --purge --force-all ibstack-ofed; fi
    apt_install "$TMPDIR/ibstack-ofed.deb"
    ldconfig
    remove_conda_stack
    # A module for hardware whose libraries are absent, such as ROCm, would be listed as a transport.
    for module in $(dpkg --listfiles ibstack-ofed | grep -E '/ucx/libuc.*_(rocm|xpmem|knem|fuse)'); do rm -f "$module"; done
}
