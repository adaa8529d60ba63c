"""Python imports this as it starts under `ibstack exec`, since its folder is on PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

# The environment may have one of its own.
_others = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != os.path.dirname(__file__)])
if _others and _others.loader:
    _others.loader.exec_module(module_from_spec(_others))

if sys.version_info[:2] >= (3, 11):  # A task or a script may start any Python.
    from ibstack.runtime.client.script import watch

    watch()
