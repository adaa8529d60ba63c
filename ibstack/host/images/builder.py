"""Runs definition files through Apptainer, in a way that works for this account."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.files import ibstack_home, temporary_sibling
from ibstack.core.manifest import BuildNote
from ibstack.core.records import write_record
from ibstack.core.slurm.commands import user_name
from ibstack.host.container.apptainer import Apptainer, Bind
from ibstack.host.images import build_log, integrity
from ibstack.host.images.base import Base, has_subordinate_ids, has_user_namespaces
from ibstack.host.images.micromamba import find_micromamba
from ibstack.host.images.proxy_and_mirrors import MOUNT_POINT, write_site_folder
from ibstack.host.images.recipe import Recipe

# gzip, because older runtimes cannot mount zstd. Higher levels take far longer, and save only a few percent.
_PACKING = "-comp gzip -Xcompression-level 1"

# Not from /: the host's /tmp and /var/tmp are mounted during %post, and -xdev does not stop at a mount of the same disk.
_TIDY_DEBIAN = """%post
    apt-get clean
    find /etc /run /usr /var \\( -path /var/tmp -o -path /etc/hosts -o -path /etc/resolv.conf \\) -prune \\
        -o ! -gid 0 -exec chgrp -h 0 {} + || true
"""


class _BaseFailed(IbstackError):
    """The build failed before any of ibstack's steps ran."""


def root_options(apptainer: Apptainer) -> list[str]:
    """What makes this account root for a build."""
    if os.geteuid() == 0:
        return []
    if has_subordinate_ids():
        return ["--fakeroot"]
    if not apptainer.at_least(apptainer=(1, 1)):
        raise InputError(
            f"{apptainer} builds only for an account with an entry in /etc/subuid, and yours has none.",
            "build with a recent Apptainer, which installs without root: `micromamba install -c conda-forge apptainer`. "
            f"Or ask your administrator for `{apptainer.flavour} config fakeroot --add {user_name()}`.",
        )
    # Apptainer would load the host's libfakeroot into the image, whose glibc may not fit it.
    return ["--ignore-fakeroot-command"] if has_user_namespaces() else []


class Builder:
    def __init__(self, recipe: Recipe, progress: Callable[[str], None]):
        self.recipe, self.context, self.progress = recipe, recipe.context, progress
        self.apptainer = Apptainer.find()
        self._root_options = root_options(self.apptainer)

    def base_image(self, bases: list[Base]) -> Path:
        """Builds on the first of these bases that is available."""
        write_record(self.context / "containers/build.json", BuildNote(self.recipe.base_hash()), mode=0o644)
        for base in bases[:-1]:
            try:
                return self._on(base)
            except _BaseFailed:
                self.progress(f"Could not build on {base}")
        return self._on(bases[-1])

    def extension(self, parent: Path, parent_recipe: str) -> Path:
        note = BuildNote(
            self.recipe.extension_hash(parent_recipe), parent_recipe, tuple(self.recipe.additions.described)
        )
        write_record(self.context / "containers/build.json", note, mode=0o644)
        return self._sealed(self.recipe.extension_definition(parent), "extended", "Unpacking the image to extend")

    def _on(self, base: Base) -> Path:
        if base.bootstrap == "debootstrap":
            base = self._cached(base)
        return self._sealed(self.recipe.base_definition(base), "image", f"Unpacking the base: {base}")

    def _cached(self, base: Base) -> Base:
        """A step of its own keeps the mirror's address out of the image's definition."""
        cached = ibstack_home() / "cache" / time.strftime(f"debian-{base.release}-%Y-%m.sif")
        if not cached.exists():
            cached.parent.mkdir(parents=True, exist_ok=True)
            with temporary_sibling(cached) as partial:
                shutil.move(self._run(base.header() + _TIDY_DEBIAN, "debian", f"Installing {base}"), partial)
                partial.replace(cached)
            for older in set(cached.parent.glob(f"debian-{base.release}-*.sif")) - {cached}:
                older.unlink(missing_ok=True)
        return Base("localimage", str(cached))

    def _sealed(self, definition: str, stem: str, first_step: str) -> Path:
        image = self._run(definition, stem, first_step)
        integrity.seal(image, self.apptainer)
        return image

    @cached_property
    def _log(self) -> Path:
        log = ibstack_home() / "logs" / time.strftime(f"build-%Y%m%d-%H%M%S-{os.getpid()}.log")
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch(mode=0o600)
        self.progress(f"Logging to {log}")
        return log

    @cached_property
    def _options(self) -> list[str]:
        shutil.copy(find_micromamba(ibstack_home() / "cache"), self.context / "containers/micromamba")
        write_site_folder(self.context / "site", self.recipe.settings.debian_mirror)
        options = Bind(str(self.context / "site"), MOUNT_POINT, read_only=True).arguments()
        options += self._root_options
        if self.apptainer.at_least(apptainer=(1, 4)):
            options += ["--mksquashfs-args", _PACKING]
        return options

    def _run(self, definition: str, stem: str, step: str) -> Path:
        file, image = self.context / f"{stem}.def", self.context / f"{stem}.sif"
        file.write_text(definition)
        first_step, lines = step, list[str]()
        with self._log.open("a", buffering=1) as log:
            self.progress(step)
            try:
                with self.apptainer.building(file, image, self._options, self.context) as output:
                    for line in output:
                        log.write(line)
                        if stem != "debian" and (next_step := build_log.step_in(line)):
                            step, lines = next_step, []
                            self.progress(step)
                        else:
                            lines.append(line)
            except subprocess.CalledProcessError as error:
                at_base = step == first_step
                raise (_BaseFailed if at_base else IbstackError)(
                    f"the build failed at: {step}. No image was made.",
                    build_log.hint_for(lines) or ("try another --base or --from." if at_base else "see the log."),
                    self._log,
                    build_log.lines_that_matter(lines),
                ) from error
        return image
