# shellcheck shell=sh
export PATH="/opt/ibstack/bin:$PATH"
# Packages from the host's Python must not replace the image's.
export PYTHONNOUSERSITE=1 PYTHONPATH='' PYTHONHOME=''
# The host's values name files that the image lacks.
export SSL_CERT_FILE=/opt/ibstack/ssl/cacert.pem
export RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=1
export LANG=C.UTF-8
