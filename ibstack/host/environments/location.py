"""From `active`, a name or a folder to an environment."""

import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.environments import release_of
from ibstack.core.errors import InputError, suggest
from ibstack.core.files import read_line
from ibstack.core.ownership import require_own

_IN_A_PROJECT = (".pixi/envs/default", ".venv", "venv")
_CONDA_HOMES = (".conda", "micromamba", ".local/share/mamba", "miniforge3", "mambaforge", "miniconda3", "anaconda3")
_MOST_LINKS = 20
_ACTIVATION = re.compile(
    r"""\s*(?:\S*(?:conda|mamba)|source|\.) +(?:(\S+)/bin/)?activate\b["']?(?: +(?:-[np] +)?([^\s#]+))?"""
)


@dataclass(frozen=True)
class PythonEnv:
    prefix: Path

    @property
    def python(self) -> Path:
        return self.prefix / "bin/python"

    @property
    def is_conda(self) -> bool:
        return (self.prefix / "conda-meta").is_dir()

    @property
    def site_packages(self) -> list[Path]:
        """Its own first. A virtual environment may also see those of its interpreter."""
        sees_base = "include-system-site-packages = true" in read_line(self.prefix / "pyvenv.cfg")
        name = f"python{'.'.join(map(str, self.python_release))}*/site-packages"
        prefixes = [self.prefix, *self.interpreter_prefixes[-1:]] if sees_base else [self.prefix]
        return list(dict.fromkeys(folder.resolve() for prefix in prefixes for folder in prefix.glob(f"lib/{name}")))

    @property
    def python_release(self) -> tuple[int, ...]:
        found = [folder.parent for folder in self.prefix.glob("lib/python[23].*/site-packages")]
        return max((release_of(folder.name) for folder in found if not folder.is_symlink()), default=())

    @property
    def interpreter_prefixes(self) -> list[Path]:
        """The installations that bin/python links through. The last one holds the real interpreter."""
        hops = [self.python]
        while hops[-1].is_symlink() and len(hops) < _MOST_LINKS:
            hops.append(Path(os.path.normpath(hops[-1].parent / hops[-1].readlink())))
        # A copy of the interpreter finds its library by this line.
        lines = (line.partition("=") for line in read_line(self.prefix / "pyvenv.cfg").splitlines())
        homes = [Path(value.strip()).parent for key, _, value in lines if key.strip() == "home"]
        prefixes = [*(hop.parent.parent for hop in hops), *homes]
        return list(dict.fromkeys(path for prefix in prefixes for path in (prefix, prefix.resolve()) if path.is_dir()))

    def install_command(self, *packages: str) -> str:
        """The command that adds packages, with the tool that made this environment."""
        if ".pixi" in self.prefix.parts:
            return shlex.join(["pixi", "add", *packages])
        if self.is_conda:
            tool = next(filter(shutil.which, ("conda", "mamba", "micromamba")), "conda")
            return shlex.join([tool, "install", "-p", str(self.prefix), "-c", "conda-forge", *packages])
        if "\nuv = " in read_line(self.prefix / "pyvenv.cfg"):
            return shlex.join(["uv", "pip", "install", "--python", str(self.python), *packages])
        return shlex.join([str(self.python), "-m", "pip", "install", *packages])


def is_environment(folder: Path) -> bool:
    return os.path.isdir(folder / "conda-meta") or os.path.exists(folder / "pyvenv.cfg")


def is_program(reference: str) -> bool:
    """Whether python_env names an interpreter, which need not be an environment's, nor on this host."""
    return reference in ("python", "python3") or re.fullmatch(r"(.*/)?bin/python[\d.]*t?", reference) is not None


def find_program(reference: str) -> str:
    """A bare name stays, since the prologue may change what it stands for."""
    program = os.path.abspath(os.path.expanduser(reference)) if "/" in reference else reference
    if not shutil.which(program):
        raise InputError(f"there is no Python {program} on this host.", "check python_env.")
    return program


def loads_node_software(script: str) -> bool:
    """Whether it loads a module or extends a search path. Apptainer's own module does not count."""
    loads_module = r"\b(module +(load|add)|ml|spack +load) +(?!(?i:apptainer|singularity)\S* *$)\w"
    lines = [line.partition("#")[0] for line in script.splitlines()]
    return any(re.search(loads_module, line) or re.search(r"\b(PYTHON)?PATH\+?=", line) for line in lines)


def activated_environment(script: str) -> str | None:
    """The name or folder of the last environment that some lines of shell activate."""
    found = None
    for line in re.split(r"[\n;]|&&", script):
        if match := _ACTIVATION.match(line):
            found = (match[2] or match[1] or "base").strip("\"'")
    return found


def is_this_environment(reference: str) -> bool:
    """Whether a name or a folder, as a line of shell has it, is that of the running Python."""
    with suppress(InputError):
        return find_environment(os.path.expandvars(reference)).prefix.samefile(sys.prefix)
    return Path(reference).name == Path(sys.prefix).name


def find_environment(reference: str) -> PythonEnv:
    if reference == "active":
        reference = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX") or ""
        if not reference:
            raise InputError("no environment is active in this shell.", "activate yours, or give its folder or name.")
    folder = Path(os.path.abspath(os.path.expanduser(reference)))
    if folder.parent.name == "bin" and folder.name.startswith("python"):
        folder = folder.parent.parent
    named = _conda_environments()
    candidates = [folder, *([named[reference]] if reference in named else []), *(folder / n for n in _IN_A_PROJECT)]
    if not (prefix := next(filter(is_environment, candidates), None)):
        if "/" in reference or os.path.exists(folder):
            hint = "create it first, as with `conda env create -f FILE`." if os.path.isfile(folder) else ""
            raise InputError(
                f"{folder} is not a conda or virtual environment.",
                hint or "give the folder that holds conda-meta or pyvenv.cfg, or `active`.",
            )
        hint = (
            suggest(reference, named, "conda environments")
            if named
            else "give its folder, or activate it and say `active`."
        )
        raise InputError(f"there is no environment {reference}.", hint)
    if reference in named and prefix != named[reference]:  # The user may never have seen this folder of the same name.
        require_own(prefix)
    environment = PythonEnv(prefix)
    if not environment.python.exists():
        fix = (
            f"run `{environment.install_command('python', 'distributed')}`."
            if environment.is_conda
            else "make it anew."
        )
        raise InputError(f"the environment {prefix} has no working bin/python.", fix)
    return environment


def _conda_environments() -> dict[str, Path]:
    """The user's conda environments by name. If two share a name, the one of the conda in use wins."""
    variables, home = os.environ, Path.home()
    roots = [Path(variables[name]) for name in ("MAMBA_ROOT_PREFIX",) if variables.get(name)]
    roots += [Path(tool).parent.parent for tool in (variables.get("CONDA_EXE"), shutil.which("conda")) if tool]
    roots += [home / name for name in _CONDA_HOMES]
    listed = f"{variables.get('CONDA_ENVS_PATH', '')}:{variables.get('CONDA_ENVS_DIRS', '')}".split(":")
    holders = [*map(Path, filter(None, listed)), *(root / "envs" for root in roots)]
    found = [folder for holder in holders if os.access(holder, os.R_OK) for folder in sorted(holder.glob("*"))]
    found += map(Path, read_line(home / ".conda/environments.txt").splitlines())
    pairs = [*(("base", root) for root in roots), *((folder.name, folder) for folder in found)]
    return {name: folder for name, folder in reversed(pairs) if is_environment(folder)}
