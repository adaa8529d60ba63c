"""Finds micromamba, or fetches it from conda-forge."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

from ibstack.core.errors import IbstackError


def find_micromamba(cache: Path) -> Path:
    found = shutil.which("micromamba")
    if found:
        return Path(found).resolve()
    if not (cache / "micromamba").exists():
        _fetch(cache)
    return cache / "micromamba"


def _fetch(cache: Path) -> None:
    import rattler

    async def install(prefix: str) -> None:
        alias = os.environ.get("CONDA_CHANNEL_ALIAS")
        channel = f"{alias.rstrip('/')}/conda-forge" if alias else "conda-forge"
        records = await rattler.solve([channel], ["micromamba>=2"], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, cache_dir=Path(prefix, "cache"), show_progress=False)

    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as prefix:
        try:
            asyncio.run(install(prefix))
        except Exception as error:
            raise IbstackError(
                f"could not fetch micromamba from conda-forge: {error}",
                "put micromamba on your PATH, or set https_proxy or CONDA_CHANNEL_ALIAS.",
            ) from error
        Path(prefix, "bin/micromamba").replace(cache / "micromamba")
