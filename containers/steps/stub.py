"""The `ibstack` of an image. On first use it loads the ibstack that the run carries, and then stands for that.

With no run, it loads the one that built the image. Under `ibstack exec` and in jobs, it is never imported.
"""

import importlib
import os
import sys
from pathlib import Path

_BUILT_WITH = Path("/opt/ibstack/share/runtime.zip")
_stub = sys.modules[__name__]


def _runtime_of(run):
    """The loaded ibstack looks for the run again, and has the errors for a name that is wrong or ambiguous."""
    runs = Path(os.environ.get("IBSTACK_HOME") or Path.home() / ".ibstack", "runs")
    wanted = os.fspath(run or os.environ.get("IBSTACK_RUN", ""))
    if wanted:
        folders = [Path(wanted) if "/" in wanted else runs / wanted]
    else:
        folders = [folder for folder in runs.glob("[!.]*") if not os.path.exists(folder / "end.json")]
    archives = [folder.resolve() / "runtime.zip" for folder in folders if os.path.isfile(folder / "runtime.zip")]
    own = [archive for archive in archives if archive.stat().st_uid == os.getuid()]
    return max(own, key=os.path.getmtime, default=_BUILT_WITH)


def _load(run=None):
    if sys.modules[__name__] is _stub:
        sys.path.insert(0, str(_runtime_of(run)))
        del sys.modules[__name__]
    return importlib.import_module(__name__)


def connect(run=None, **options):
    """Connect to a run, and return a plain Client."""
    return _load(run).connect(run, **options)


def __getattr__(name):
    return getattr(_load(), name)


def __dir__():
    return dir(_load())


class _Submodules:
    """`import ibstack.x` looks in here. A plain `import ibstack` does not, so the run can still be named."""

    def __iter__(self):
        return iter(_load().__path__)


__path__ = _Submodules()
