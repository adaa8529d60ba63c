"""The image's %test. UCX drops a module that does not load without a word, so each is loaded here."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib import import_module

from ibstack.core.files import read_json
from ibstack.core.manifest import MANIFEST_FILE
from ibstack.runtime import ucx_library

_PACKAGES = ("bokeh", "cryptography", "dask.dataframe", "distributed", "numpy", "pandas", "pyarrow")


def problems() -> Iterator[str]:
    for module in ucx_library.VERBS_MODULES:
        # Before 1.18, mlx5 is part of the ib module.
        if module == "ib_mlx5" and not ucx_library.version_at_least(1, 18):
            continue
        try:
            ucx_library.load_module(module)
        except OSError as error:
            yield f"UCX's {module} module does not load: {error}"
    has_ucxx = "ucx" not in read_json(MANIFEST_FILE).get("unavailable_protocols", {})
    for package in _PACKAGES + (("ucxx", "distributed_ucxx") if has_ucxx else ()):
        try:
            import_module(package)
        except Exception as error:
            yield f"{package} does not import: {error!r}"
    for library in ("libucp", "libibverbs"):
        if len(copies := ucx_library.loaded_copies(library)) > 1:
            yield f"two stacks are mixed: {', '.join(map(str, sorted(copies)))}"


def main() -> int:
    found = list(problems())
    for problem in found:
        print(f"ERROR: {problem}", file=sys.stderr)
    if not found:
        print(f"UCX {ucx_library.version()} loads with {', '.join(ucx_library.VERBS_MODULES)}")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
