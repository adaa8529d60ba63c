"""Which definition file and which folder of locks a build uses."""

from dataclasses import dataclass

from ibstack.core.errors import InputError
from ibstack.core.settings.sections import BuildSettings
from ibstack.host.assets import asset

DEFAULT_CUDA = "12"


@dataclass(frozen=True)
class Flavour:
    name: str
    """Its folder in containers/: cpu, cuda12, cuda12-rapids-25.10."""

    @property
    def definition(self) -> str:
        return "cpu.def" if self.name == "cpu" else "cuda.def"


def choose_flavour(settings: BuildSettings) -> Flavour:
    if not settings.cuda and not settings.rapids:
        return Flavour("cpu")
    newest = f"cuda{settings.cuda or DEFAULT_CUDA}"
    folders = sorted(path.name for path in asset("containers").glob("cuda*") if path.is_dir())
    wanted = newest
    if settings.rapids and _rapids_of(newest) != _numbers(settings.rapids):
        older = (name for name in folders if name.startswith(f"{newest}-rapids-"))
        matches = (name for name in older if _numbers(name.rpartition("-")[2]) == _numbers(settings.rapids))
        wanted = next(matches, f"{newest}-rapids-{settings.rapids}")
    if wanted not in folders:
        raise InputError(f"there are no locks for {wanted}.", f"the GPU images are: {', '.join(folders) or 'none'}.")
    return Flavour(wanted)


def _numbers(release: str) -> list[str]:
    """25.08, 25.8 and 25.8.0 are one release."""
    return [part.lstrip("0") for part in release.split(".")[:2]]


def _rapids_of(folder: str) -> list[str]:
    lock = asset("containers") / folder / "pip.lock"
    pins = (line.split()[0] for line in lock.read_text().splitlines() if line) if lock.exists() else ()
    return next((_numbers(pin.partition("==")[2]) for pin in pins if pin.startswith("dask-cuda==")), [])
