"""Gathers what a user adds to an image into the folder additions/ that containers/extend.def reads."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement

from ibstack.core.environments import NEWEST_TESTED_DASK, OLDEST_DASK, OLDEST_PYTHON, dotted_release, release_of
from ibstack.core.errors import InputError
from ibstack.core.files import as_text
from ibstack.core.settings.sections import BuildSettings
from ibstack.host.environments.location import PythonEnv, find_environment
from ibstack.host.images.conda_entries import (
    CONDA_LINE,
    DASK,
    IMPLIED_CHANNELS,
    STACK,
    UNDER_THE_STACK,
    conda_listing,
    is_spec_file,
)
from ibstack.host.images.from_env import freeze
from ibstack.host.images.ofed import stage_bundle
from ibstack.host.settings import yaml_file

_IN_BUILD = Path("/opt/ibstack-build/additions")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_PATH_OPTION = re.compile(r"(-[rcef]|--(?:requirement|constraint|editable|find-links)(?=[=\s]))[=\s]*(.+)")
# pip also takes a relative path after file:, and conda's own manual writes `-r file:requirements.txt`.
_FILE_ADDRESS = re.compile(r"(?:^|[\s@+])file:(?://(?:localhost)?)?([^#]*)")
_ENDING = re.compile(r"\s*;\s.*|\s+--\w.*")
_LITTER = shutil.ignore_patterns(".*", "__pycache__", "*.sif", "*.egg-info", "node_modules")


@dataclass
class Additions:
    folder: Path
    described: list[str] = field(default_factory=list)
    """What was added, as the manifest lists it."""
    python: str | None = None
    """The version that the conda packages ask for."""
    warnings: list[str] = field(default_factory=list)
    loosen: bool = False
    _staged: int = 0

    @classmethod
    def stage(cls, settings: BuildSettings, folder: Path) -> Additions:
        folder.mkdir()
        self = cls(folder, loosen=settings.loosen)
        if settings.loosen:
            self.append("loosen", ["yes"])
        if settings.ofed:
            bundle = _existing(settings.ofed, "bundle")
            stage_bundle(bundle, folder / "ofed")
            self.describe("ofed", bundle.name)
        if settings.dask:
            self._add("dask", [self._dask_version(settings.dask)])
        if settings.from_env:
            self._add_installed(find_environment(settings.from_env))
        self._add("apt", _names(settings.apt))
        for package in settings.conda:
            self.add_conda(package)
            self.describe("conda", package)
        if settings.environment:
            self._add_environment(_existing(settings.environment, "environment file"))
        for requirement in settings.pip:
            self._add_requirements([requirement], Path.cwd())
            self.describe("pip", requirement)
        for name in settings.requirements:
            file = _existing(name, "requirements file")
            self._add_requirements(_logical_lines(file), file.parent, (file,))
            self.describe("requirements", file.name)
        for name in settings.project:
            project = _existing(name, "project")
            self.append("pip.txt", [self.local(project)])
            self.describe("project", project.name)
        return self

    def _dask_version(self, text: str) -> str:
        match = re.fullmatch(r"(?:==?|v)?(20\d\d)\.(\d\d?)(\.\d+)?", text)
        if not match or (int(match[1]), int(match[2])) < OLDEST_DASK:
            oldest = dotted_release(OLDEST_DASK)
            raise InputError(f"ibstack cannot run Dask {text}.", f"give a release from {oldest} on, such as 2025.10.0.")
        if (int(match[1]), int(match[2])) > NEWEST_TESTED_DASK:
            newest = dotted_release(NEWEST_TESTED_DASK)
            self.warnings.append(
                f"Dask {text} is newer than {newest}, the last that was tested. The image's own test decides."
            )
        return f"{match[1]}.{int(match[2])}{match[3] or '.*'}"

    def describe(self, kind: str, what: str) -> None:
        self.described.append(f"{kind} {re.sub(r'(?<=://)[^/]*@', '', what)}")

    def append(self, name: str, lines: Iterable[str]) -> None:
        if text := "".join(f"{line}\n" for line in lines):
            with (self.folder / name).open("a", encoding="utf-8") as file:
                file.write(text)

    def _add(self, kind: str, packages: Iterable[str]) -> None:
        for package in packages:
            if package.startswith("-"):
                raise InputError(f"{package!r} is not the name of a package.", f"give --{kind} one package each time.")
            self.append(f"{kind}.txt", [package])
            self.describe(kind, package)

    def _add_installed(self, environment: PythonEnv) -> None:
        frozen = freeze(environment)
        for entry in frozen.conda:
            self.add_conda(entry)
        self.append("channels.txt", (name for name in frozen.channels if name not in IMPLIED_CHANNELS))
        self.append("sources.txt", [f"{version} {self.local(source)}" for version, source in frozen.sources])
        self.append("exact.txt", frozen.pip)
        self.append("keep.txt", frozen.names)
        for name, content in frozen.activation.items():
            (file := self.folder / "activation" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        self.warnings += frozen.warnings
        self.describe("from-env", environment.prefix.name)

    def _add_environment(self, file: Path) -> None:
        if file.is_dir():
            hint = f"build with `--from-env {file}`, or run on it as it is with `ibstack submit --python-env {file}`."
            raise InputError(f"{file} is a folder, not an environment file.", hint)
        lines = _logical_lines(file)
        content = conda_listing(lines) if is_spec_file(file, lines) else yaml_file.load(file)
        dependencies, channels = content.get("dependencies"), content.get("channels") or []
        if not isinstance(dependencies, list) or not isinstance(channels, list):
            raise InputError(f"{file} has no list of dependencies.", "give a conda environment.yml.")
        self.append("channels.txt", (str(name) for name in channels if name not in IMPLIED_CHANNELS))
        for entry in filter(None, dependencies):
            if isinstance(entry, dict) and list(entry) == ["pip"] and isinstance(entry["pip"], list | None):
                self._add_requirements(map(str, filter(None, entry["pip"] or ())), file.parent)
            elif not isinstance(entry, str):
                raise InputError(
                    f"{file}: {entry!r} is not a package.", "list conda packages, and pip's under `- pip:`."
                )
            else:
                self.add_conda(entry)
        self.describe("environment", file.name)

    def add_conda(self, entry: str) -> None:
        """The image has these already, so a version of Python or Dask among conda's packages is a choice of it."""
        match = re.fullmatch(r"(?:\S+::)?(\w[\w.-]*)\s*(.*)", entry)
        if not match:
            raise InputError(f"{entry!r} is not a conda package.", "write NAME, or NAME=VERSION.")
        name, exact = match[1].lower(), re.match(r"=*\s*(\d+\.\d+(\.\d+)?)", match[2])
        if name in STACK and match[2]:
            self.warnings.append(f"{entry} is left out: the image has its own.")
        elif exact and name in UNDER_THE_STACK:
            self.append("conda.txt", [f"{name}>={exact[1]}" if name[0] != "_" else name])
        elif exact and name in ("python", *DASK) and self._is_too_old(name, exact[1]):
            return
        elif name == "python" and exact:
            self.python = dotted_release(release_of(exact[1]))
            self.append("conda.txt", [entry])
        elif name not in (*DASK, "pip"):
            self.append("conda.txt", [entry])
        elif name != "pip" and exact and not (self.folder / "dask.txt").exists():
            self.append("dask.txt", [self._dask_version(exact[1])])
        elif name != "pip" and match[2]:
            self.append("pip.txt", [f"dask=={self._dask_version(exact[1])}" if exact else f"dask{match[2]}"])

    def _is_too_old(self, name: str, version: str) -> bool:
        oldest = OLDEST_PYTHON if name == "python" else OLDEST_DASK
        if release_of(version) >= oldest:
            return False
        if not self.loosen:
            hint = f"give {dotted_release(oldest)} or later; or add --loosen, which takes the image's own."
            raise InputError(f"ibstack cannot run {'Python' if name == 'python' else 'Dask'} {version}.", hint)
        self.warnings.append(f"Loosened {name} {version}, which is too old, to the image's own.")
        return True

    def _add_requirements(self, lines: Iterable[str], folder: Path, within: tuple[Path, ...] = ()) -> None:
        staged = list(self._with_local_files(lines, folder, within))
        hashed = any("--hash" in line for line in staged)
        self.append(f"hashed-{len(list(self.folder.glob('hashed-*')))}.txt" if hashed else "pip.txt", staged)

    def _with_local_files(self, lines: Iterable[str], folder: Path, within: tuple[Path, ...]) -> Iterator[str]:
        """The build cannot see the host's files, so those that a line names are copied in."""
        for line in lines:
            option, ending = _PATH_OPTION.fullmatch(line), _ENDING.search(line)
            subject, conditions = (line[: ending.start()], ending[0]) if ending else (line, "")
            letter, value = (option[1].lstrip("-")[0], option[2].strip("'\"")) if option else ("", subject)
            if address := _FILE_ADDRESS.search(value):
                value = unquote(address[1])
            path, extras = re.fullmatch(r"(.*?)(\[[\w, -]*\])?", value).groups("")  # type: ignore[union-attr]
            named = re.match(r"([\w.-]+)(\[.*?])?\s*@\s*file:", subject)
            pinned = re.fullmatch(r"(?i)(dask|distributed)(?:\[.*])?\s*==\s*([\d.]+)", subject)
            if named and not os.path.exists(folder / path):  # `pip freeze` names the folder in which conda built it.
                self.warnings.append(f"{named[1]} is taken by name, in any version: {path} is not on this host.")
                yield named[1] + conditions
            elif CONDA_LINE.fullmatch(line):
                raise InputError(f"{line} is a line of conda's, not of pip's.", "give that file to --environment.")
            elif pinned and self.loosen and self._is_too_old(pinned[1], pinned[2]):
                continue
            elif "://" in value:
                # An editable install would point at a folder that the build removes.
                yield value if letter == "e" else line
            elif letter in ("r", "c"):
                file = _existing(value, "requirements file", folder)
                if file in within:
                    raise InputError(f"{file} includes itself.", "remove that -r or -c line.")
                nested = list(self._with_local_files(_logical_lines(file), file.parent, (*within, file)))
                if letter == "c":
                    name = self._fresh("constraints.txt")
                    self.append(str(name), nested)
                    nested = [f"-c {_IN_BUILD / name}"] if nested else []
                yield from nested
            elif letter == "f":
                name = self._fresh("links")
                shutil.copytree(_existing(value, "folder", folder), self.folder / name)
                yield f"-f {_IN_BUILD / name}"
            elif not letter and _is_for_pip_alone(value):
                yield line
            else:
                yield self.local(_existing(path, "package", folder)) + extras + conditions

    def _fresh(self, name: str) -> Path:
        self._staged += 1
        place = Path("local" if name.endswith(_ARCHIVES) else "sources", str(self._staged))
        (self.folder / place).mkdir(parents=True)
        return place / name

    def local(self, source: Path) -> str:
        if source.is_dir():
            name = self._fresh("project")
            _copy_project(source, self.folder / name)
        elif source.name.endswith(_ARCHIVES):
            name = self._fresh(source.name)
            shutil.copyfile(source, self.folder / name)
        else:
            raise InputError(f"{source} is not a project folder or a wheel.", "a list of packages is --requirements.")
        return str(_IN_BUILD / name)


def _existing(name: str, what: str, folder: Path = Path()) -> Path:
    path = folder / Path(name).expanduser()
    if not os.path.exists(path):
        hint = "check the path, or write a requirement such as numpy>=2." if what == "package" else "check the path."
        raise InputError(f"the {what} {path} does not exist.", hint)
    return path.resolve()


def _names(values: Iterable[str]) -> list[str]:
    return [name for value in values for name in re.split(r"[,\s]+", value) if name]


def _logical_lines(file: Path) -> list[str]:
    text = "\n".join(as_text(file.read_bytes()).splitlines())
    lines = re.sub(r"(?m)(^|[ \t])#.*", "", text).replace("\\\n", " ").splitlines()
    return [line.strip() for line in lines if line.strip()]


def _is_for_pip_alone(text: str) -> bool:
    """An option, or a package by its name: nothing that lies on this host."""
    try:
        return text.startswith("-") or not Requirement(text).name.endswith(_ARCHIVES)
    except InvalidRequirement:
        return False


def _copy_project(source: Path, target: Path) -> None:
    """What git tracks or would track; outside git, all but hidden files, environments and images."""
    if not any((source / name).exists() for name in ("pyproject.toml", "setup.py")):
        raise InputError(
            f"{source} has no pyproject.toml or setup.py.",
            "add one. Plain modules need no build: workers import from the folder that you submit from.",
        )
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    answer = b""
    if shutil.which("git"):
        answer = subprocess.run(listing, cwd=source, capture_output=True, check=False).stdout
    tracked = [Path(os.fsdecode(name)) for name in answer.split(b"\0") if name]

    def ignored(folder: str, names: list[str]) -> set[str]:
        here = Path(folder).relative_to(source)
        unwanted = {name for name in names if here / name not in known} if tracked else _LITTER(folder, names)
        return unwanted | {
            name
            for name in names
            if name.endswith(".sif")
            or any(os.path.exists(Path(folder, name, sign)) for sign in ("pyvenv.cfg", "conda-meta"))
        }

    known = {*tracked, *(parent for path in tracked for parent in path.parents)}
    shutil.copytree(source, target, ignore=ignored, ignore_dangling_symlinks=True)
