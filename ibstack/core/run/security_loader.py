"""Tells Dask, in this process and its children, whom to ask when a Client is given only an address."""

import os
import sys

NEXT_LOADER = "IBSTACK_NEXT_SECURITY_LOADER"
"""Names the user's own loader, which is asked about other addresses."""
_KEY = "distributed.client.security-loader"
_VARIABLE = "DASK_DISTRIBUTED__CLIENT__SECURITY_LOADER"
_LOADER = "ibstack.runtime.client.joining.security_for"


def install_security_loader() -> None:
    """It imports no Dask: one that comes later reads the variable."""
    config = sys.modules.get("dask.config")
    earlier = config.get(_KEY, None) if config else os.environ.get(_VARIABLE)
    if earlier and earlier != _LOADER:
        os.environ[NEXT_LOADER] = earlier
    os.environ[_VARIABLE] = _LOADER
    if config:
        config.set({_KEY: _LOADER})
