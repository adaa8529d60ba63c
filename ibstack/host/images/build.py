"""`ibstack build`: from containers/cpu.def to an image file."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.files import ibstack_home, sibling, tail
from ibstack.core.settings.spec import Spec
from ibstack.host.apptainer import Apptainer, Bind
from ibstack.host.assets import PACKAGE, asset
from ibstack.host.images import store
from ibstack.host.images.base import Base, choose_bases, has_subordinate_ids
from ibstack.host.images.flavours import Flavour, choose_flavour
from ibstack.host.images.micromamba import find_micromamba
from ibstack.host.images.site_access import MOUNT_POINT, write_site_folder

_STEP = re.compile(r"^ibstack-step: (.*)")
_APPTAINER_STEPS = {"Running testscript": "Testing the image", "Creating SIF file": "Packing the image"}


@dataclass(frozen=True)
class Built:
    image: store.Image
    changed: bool


def build(spec: Spec, name: str, output: Path | None, force: bool, progress: Callable[[str], None]) -> Built:
    apptainer = Apptainer.find()
    if output and not os.access(output.absolute().parent, os.W_OK):
        raise InputError(f"cannot write to {output.absolute().parent}.", "give an --output in a folder of yours.")
    with tempfile.TemporaryDirectory(prefix="ibstack-build-") as temporary:
        context = Path(temporary)
        flavour = choose_flavour(spec.build)
        recipe = _stage(context, spec, flavour)
        existing = store.try_resolve(str(output.absolute()) if output else name, spec, apptainer)
        if existing and existing.manifest.recipe == recipe and not force:
            return Built(existing, changed=False)

        log = ibstack_home() / "logs" / time.strftime(f"build-%Y%m%d-%H%M%S-{os.getpid()}.log")
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch(mode=0o600)
        progress(f"Logging to {log}")
        shutil.copy(find_micromamba(ibstack_home() / "cache"), context / "containers/micromamba")
        write_site_folder(context / "site")
        builder = _Builder(apptainer, context, log, progress, flavour)
        fallback = existing or store.try_resolve("default", spec, apptainer)
        made = builder.on_first_that_works(choose_bases(spec.build, fallback.path if fallback else None))
        if output:
            with sibling(output.absolute()) as partial:
                shutil.move(made, partial)
                partial.replace(output)
        else:
            store.add(store.user_store(), made, name)
    return Built(store.resolve(str(output.absolute()) if output else name, spec, apptainer), changed=True)


def _stage(context: Path, spec: Spec, flavour: Flavour) -> str:
    """Copy in what the definition file needs, and return its hash."""
    litter = shutil.ignore_patterns("__pycache__", "_assets", "micromamba")
    for folder in ("steps", flavour.name):
        shutil.copytree(asset("containers") / folder, context / "containers" / folder, ignore=litter)
    shutil.copy(asset("containers") / flavour.definition, context / "containers")
    shutil.copytree(PACKAGE, context / "ibstack", ignore=litter)
    digest = hashlib.sha256(repr(spec.build).encode())
    for path in sorted(path for path in context.rglob("*") if path.is_file()):
        digest.update(bytes(path.relative_to(context)) + hashlib.sha256(path.read_bytes()).digest())
    (context / "containers/recipe").write_text(digest.hexdigest())
    return digest.hexdigest()


@dataclass(frozen=True)
class _Builder:
    apptainer: Apptainer
    context: Path
    log: Path
    progress: Callable[[str], None]
    flavour: Flavour

    def on_first_that_works(self, bases: list[Base]) -> Path:
        for base in bases[:-1]:
            try:
                return self._on(base)
            except IbstackError:
                self.progress(f"Could not build on {base}")
        return self._on(bases[-1])

    def _on(self, base: Base) -> Path:
        self.progress(f"Preparing the base: {base}")
        if base.bootstrap == "debootstrap":
            base = self._cached(base)
        body = (asset("containers") / self.flavour.definition).read_text()
        body = re.sub(r"(?<=/install\.sh )\S+", self.flavour.name, body)
        return self._run(base.header() + body[body.index("\n%") :], "image")

    def _cached(self, base: Base) -> Base:
        """A step of its own keeps the mirror's address out of the image's definition."""
        cached = ibstack_home() / "cache" / time.strftime("debian-12-%Y-%m.sif")
        if not cached.exists():
            cached.parent.mkdir(parents=True, exist_ok=True)
            clean_up = "%post\n    apt-get clean\n    find / -xdev ! -gid 0 -exec chgrp -h 0 {} + || true\n"
            with sibling(cached) as partial:
                shutil.move(self._run(base.header() + clean_up, "base"), partial)
                partial.replace(cached)
        return Base("localimage", str(cached))

    def _run(self, definition: str, stem: str) -> Path:
        recipe, image = self.context / f"{stem}.def", self.context / f"{stem}.sif"
        recipe.write_text(definition)
        options = Bind(str(self.context / "site"), MOUNT_POINT, read_only=True).arguments()
        if os.geteuid() != 0 and (has_subordinate_ids() or self.apptainer.flavour != "apptainer"):
            options.append("--fakeroot")
        if self.apptainer.at_least(apptainer=(1, 4)):
            # gzip, because older runtimes cannot mount zstd. Its default level takes five times as long.
            options += ["--mksquashfs-args", "-comp gzip -Xcompression-level 3"]
        try:
            with self.log.open("a", buffering=1) as log:
                for line in self.apptainer.build(recipe, image, options, self.context):
                    log.write(line)
                    if stem == "image":
                        self._report(line)
        except subprocess.CalledProcessError as error:
            raise IbstackError(
                "the build failed.",
                "if a download failed, set https_proxy or your pip and conda mirrors; or try another --base.",
                self.log,
                tail(self.log),
            ) from error
        return image

    def _report(self, line: str) -> None:
        if step := _STEP.match(line):
            self.progress(step[1])
        for sign, words in _APPTAINER_STEPS.items():
            if sign in line:
                self.progress(words)
