#!/bin/bash
# install.sh FLAVOUR [PYTHON]: runs in %post. Installs the locked packages of containers/FLAVOUR and ibstack's stub.
# shellcheck source=containers/steps/common.sh
source "$(dirname "$0")/common.sh"
flavour=$1

step "Installing Python, rdma-core and UCX"
# The base may be an older ibstack image.
rm -rf "$prefix"
if dpkg --status ibstack-ofed &>/dev/null; then dpkg --purge --force-all ibstack-ofed; fi
bash "$steps/packages.sh" "$micromamba" "$source_dir/containers/$flavour" "$prefix" "${@:2}"

site_packages=$("$python" -I -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
rm -rf "$site_packages"/{pandas,pyarrow}/tests "$site_packages"/{libucxx,pyarrow}/include \
    "$site_packages"/bokeh/server/static/{lib,js/lib} "$prefix"/share/{doc,info,man} /usr/share/{doc,info,locale,man}/*
find "$prefix" -name '*.a' -delete
finish "$flavour"
