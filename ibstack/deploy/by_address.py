"""Tells Dask, in this process and its children, where to find the certificate for a run's address."""

import os
import sys

_KEY = "distributed.client.security-loader"
_VARIABLE = "DASK_DISTRIBUTED__CLIENT__SECURITY_LOADER"
_LOADER = "ibstack.runtime.client.admission.security_for"


def let_clients_join_by_address() -> None:
    """It imports no Dask: one that comes later reads the variable."""
    config = sys.modules.get("dask.config")
    earlier = config.get(_KEY, None) if config else os.environ.get(_VARIABLE)
    if earlier and earlier != _LOADER:
        os.environ["IBSTACK_NEXT_SECURITY_LOADER"] = earlier
    os.environ[_VARIABLE] = _LOADER
    if config:
        config.set({_KEY: _LOADER})
