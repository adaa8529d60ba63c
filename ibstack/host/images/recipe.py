"""What a build is made of: the files that it is given, its definition files, and their hashes."""

from __future__ import annotations

import hashlib
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.settings.sections import BuildSettings
from ibstack.host.assets import PACKAGE, asset
from ibstack.host.images.additions import Additions
from ibstack.host.images.base import Base
from ibstack.host.images.flavours import Flavour, choose_flavour
from ibstack.host.images.integrity import file_hash

_LITTER = shutil.ignore_patterns("__pycache__", "_assets")


@dataclass(frozen=True)
class Recipe:
    """An image is a base image, made from the locks, and perhaps an extension of it."""

    settings: BuildSettings
    context: Path
    flavour: Flavour
    python: str | None
    additions: Additions

    @classmethod
    def stage(cls, settings: BuildSettings, context: Path) -> Recipe:
        _check_combination(settings)
        flavour = choose_flavour(settings)
        additions = Additions.stage(settings, context / "additions")
        for folder in ("steps", flavour.name):
            shutil.copytree(asset("containers") / folder, context / "containers" / folder, ignore=_LITTER)
        shutil.copytree(PACKAGE, context / "ibstack", ignore=_LITTER)
        shutil.copytree(asset("slurm"), context / "slurm")
        return cls(settings, context, flavour, _other_python(settings.python or additions.python, flavour), additions)

    @property
    def extends(self) -> bool:
        return bool(self.settings.from_ or self.additions.described)

    @property
    def debian(self) -> int:
        # A vendor's packages may be built for a newer system than Debian 12. Those for an older one run on both.
        return 13 if self.settings.ofed else 12

    def base_definition(self, base: Base) -> str:
        arguments = " ".join(filter(None, [self.flavour.name, self.python]))
        return base.header() + re.sub(r"(?<=/install\.sh )\S+", arguments, _body(self.flavour.definition))

    def extension_definition(self, parent: Path) -> str:
        notes = "".join(f"# Adds {addition}\n" for addition in self.additions.described)
        return notes + Base("localimage", str(parent)).header() + _body("extend.def")

    def base_hash(self) -> str:
        base = Path(re.sub(r"^\w+-archive:", "", self.settings.base or "")).expanduser()
        choices = [file_hash(base) if base.is_file() else self.settings.base, self.debian, self.python]
        return self._hash([*choices, _body(self.flavour.definition)], f"containers/{self.flavour.name}")

    def extension_hash(self, parent: str) -> str:
        return self._hash([parent, _body("extend.def")], "additions")

    def _hash(self, choices: list[object], folder: str) -> str:
        """ibstack's own source does not count: each run brings its runtime, so a new ibstack needs no new image."""
        digest = hashlib.sha256(ascii([platform.machine(), *choices]).encode())
        for name in ("containers/steps", folder):
            for path in sorted(path for path in (self.context / name).rglob("*") if path.is_file()):
                digest.update(bytes(path.relative_to(self.context)) + file_hash(path).encode())
        return digest.hexdigest()


def _body(definition: str) -> str:
    text = (asset("containers") / definition).read_text()
    return text[text.index("\n%") :]


def _check_combination(settings: BuildSettings) -> None:
    fixed = [f"--{key}" for key in ("python", "cuda", "rapids") if getattr(settings, key)]
    if settings.from_ and fixed:
        raise InputError(
            f"--from keeps the image's own Python and CUDA, so it cannot go with {' or '.join(fixed)}.",
            "leave out --from: the base is then built once, and extended.",
        )
    if settings.dask and (settings.cuda or settings.rapids):
        raise InputError("dask-cuda works with one Dask release only.", "choose --rapids in place of --dask.")


def _other_python(wanted: str | None, flavour: Flavour) -> str | None:
    """None where the locks already give that version."""
    if not wanted:
        return None
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)(\.\d+)?", wanted):
        raise InputError(f"ibstack cannot run on Python {wanted}.", "give 3.11 or later, such as 3.13.")
    lock = asset("containers") / flavour.name / f"conda-{platform.machine()}.lock"
    is_locked = lock.exists() and re.search(rf"(?m)^python={re.escape(wanted)}[.=]", lock.read_text())
    return None if is_locked else wanted
