"""The adapter to Apptainer or SingularityCE: builds and inspects through spython, and makes exec commands."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ibstack.core.errors import IbstackError, InputError
from ibstack.core.files import read_line

_CAP_SYS_RESOURCE = 24
_DRIVER = Path(__file__).with_name("spython_driver.py")


@dataclass(frozen=True)
class Bind:
    source: str
    target: str
    read_only: bool = False

    def text(self) -> str:
        """The bind as it is written in the `bind` setting."""
        is_plain = self.source == self.target and not self.read_only
        return self.source if is_plain else f"{self.source}:{self.target}" + (":ro" if self.read_only else "")

    def arguments(self) -> list[str]:
        if not re.search(r'[:,"\n]', self.source + self.target):
            return ["--bind", f"{self.source}:{self.target}" + (":ro" if self.read_only else "")]
        # --bind cannot express these characters. --mount takes CSV.
        fields = [f"source={self.source}", f"destination={self.target}"]
        quoted = ['"' + field.replace('"', '""') + '"' for field in fields]
        return ["--mount", ",".join(["type=bind", *quoted, *(["ro"] if self.read_only else [])])]


def is_limited_root() -> bool:
    """Root without CAP_SYS_RESOURCE, as in many VMs and containers, cannot start a container the plain way."""
    bounding = re.search(r"CapBnd:\s*(\w+)", read_line(Path("/proc/self/status")))
    return os.geteuid() == 0 and bounding is not None and not int(bounding[1], 16) >> _CAP_SYS_RESOURCE & 1


@dataclass(frozen=True)
class Apptainer:
    program: str = "apptainer"
    flavour: str = "apptainer"
    """Either apptainer or singularity."""
    version: tuple[int, ...] = (1, 4)

    @classmethod
    def find(cls) -> Apptainer:
        program = shutil.which("apptainer") or shutil.which("singularity")
        if not program:
            raise InputError(
                "neither apptainer nor singularity is on your PATH.",
                "try `module load apptainer`, or install it: `micromamba install -c conda-forge apptainer`.",
            )
        found = _identify(os.path.abspath(program))
        if not found.at_least(apptainer=(1, 0), singularity=(3, 9)):  # These brought --mount.
            raise InputError(
                f"{program} is {found}, and ibstack needs SingularityCE 3.9 or Apptainer 1.0, or later.",
                "look for a newer module, or install one: `micromamba install -c conda-forge apptainer`. "
                "With --image none, a run needs neither.",
            )
        return found

    def __str__(self) -> str:
        return f"{self.flavour} {'.'.join(map(str, self.version))}"

    def at_least(self, *, apptainer: tuple[int, int], singularity: tuple[int, int] | None = None) -> bool:
        needed = apptainer if self.flavour == "apptainer" else singularity
        return needed is not None and self.version >= needed

    def exec_command(self, *, contain: bool = False) -> list[str]:
        """The words before the binds and the image. No value goes through --env, which a shell would evaluate."""
        command = [self.program, "--quiet", "exec", "--cleanenv"]
        command += ["--no-eval"] if self.at_least(apptainer=(1, 1), singularity=(3, 10)) else []
        command += ["--no-privs"] if is_limited_root() else []
        return [*command, "--contain"] if contain else command

    def labels(self, image: Path) -> dict[str, str]:
        with self._spython(["inspect", str(image)], stderr=subprocess.PIPE) as process:
            output, errors = process.communicate(timeout=120)
        if process.returncode:
            raise InputError(f"{image} is not a usable image.", "build one with `ibstack build`.", excerpt=errors)
        return dict(json.loads(output))

    def run(self, *arguments: str | Path, may_ask: bool = False) -> None:
        """A command that spython lacks. With `may_ask` it can prompt for a passphrase."""
        prompts = may_ask and sys.stdin is not None and sys.stdin.isatty()
        answer = subprocess.run(
            [self.program, "--quiet", *arguments],
            stdin=None if may_ask else subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=None if prompts else subprocess.PIPE,
            text=True,
            errors="replace",
            check=False,
        )
        if answer.returncode:
            message = f"`{self.flavour} {arguments[0]}` failed."
            raise IbstackError(message, "check its arguments and your free space.", excerpt=answer.stderr or "")

    @contextmanager
    def building(self, definition: Path, image: Path, options: Sequence[str], context: Path) -> Iterator[Iterable[str]]:
        """Gives the build's output, and ends the build with the block. Raises CalledProcessError if it fails."""
        words = ["build", str(image), str(definition), "regain-capabilities" if is_limited_root() else "", *options]
        with self._spython(words, cwd=context, stderr=subprocess.STDOUT) as process:
            yield process.stdout or ()
            if process.wait():
                raise subprocess.CalledProcessError(process.returncode, "build")

    @contextmanager
    def _spython(self, words: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
        with tempfile.TemporaryDirectory(prefix="ibstack-") as shim:
            # spython only knows a program named singularity.
            Path(shim, "singularity").symlink_to(self.program)
            # A site's usual binds have no mount points in an image that is being built.
            environment = {k: v for k, v in os.environ.items() if not k.endswith(("_BIND", "_BINDPATH"))}
            environment["PATH"] = os.pathsep.join([shim, os.environ.get("PATH", ""), "/usr/sbin:/sbin"])
            options.setdefault("cwd", shim)
            # What an interrupted build leaves then goes with the caller's folder.
            environment[f"{self.flavour.upper()}_TMPDIR"] = str(options["cwd"])
            # run_path keeps the driver's own folder off sys.path.
            launch = f"import runpy; runpy.run_path({str(_DRIVER)!r}, run_name='__main__')"
            with subprocess.Popen(
                [sys.executable, "-c", launch, *words],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                text=True,
                errors="replace",
                start_new_session=True,
                **options,
            ) as process:
                try:
                    yield process
                finally:
                    if process.poll() is None:
                        _end_group(process)


@cache
def _identify(program: str) -> Apptainer:
    try:
        answer = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        raise IbstackError(f"{program} does not run: {error}", "check its installation.") from error
    version = tuple(map(int, re.findall(r"\d+", answer.stdout)[:2]))
    return Apptainer(program, "apptainer" if "apptainer" in answer.stdout else "singularity", version)


def _end_group(process: subprocess.Popen[str]) -> None:
    """Apptainer gets time to remove its files: in a fakeroot build, some belong to ids that only it can act as."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=30)
        os.killpg(process.pid, signal.SIGKILL)
