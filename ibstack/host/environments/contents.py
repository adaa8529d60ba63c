"""What an environment has installed, from its files alone: its Python may not run here."""

import json
import os
from dataclasses import dataclass
from importlib.metadata import Distribution, distributions
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from ibstack.core.files import read_json, read_line
from ibstack.host.environments.location import PythonEnv


@dataclass(frozen=True)
class CondaPackage:
    name: str
    version: str
    build: str
    channel: str
    files: tuple[str, ...]


@dataclass(frozen=True)
class PythonPackage:
    name: str
    version: str
    by_conda: bool
    source: Path | None = None
    """The folder or file on this host that it was installed from."""
    is_editable: bool = False
    address: str = ""
    """The repository or URL that it was installed from."""


def conda_packages(environment: PythonEnv) -> list[CondaPackage]:
    packages = []
    for record in filter(None, map(read_json, sorted(environment.prefix.glob("conda-meta/*.json")))):
        place = str(record.get("channel") or "conda-forge").rstrip("/").removesuffix(f"/{record.get('subdir')}")
        channel = "defaults" if "pkgs/" in place else place.rpartition("/")[2]
        packages.append(
            CondaPackage(record["name"], record["version"], record["build"], channel, tuple(record.get("files", ())))
        )
    return packages


def python_packages(environment: PythonEnv) -> list[PythonPackage]:
    owned = {
        part
        for package in conda_packages(environment)
        for file in package.files
        for part in file.split("/")[:5]
        if part.endswith((".dist-info", ".egg-info"))
    }
    packages: dict[str, PythonPackage] = {}
    for folder in environment.site_packages:
        for link in folder.glob("*.egg-link"):  # as `setup.py develop` leaves
            place, _, way_up = read_line(link).partition("\n")
            for found in distributions(path=[place]):
                name, source = canonicalize_name(found.name), Path(os.path.normpath(Path(place, way_up)))
                packages.setdefault(name, PythonPackage(name, found.version, False, source, is_editable=True))
        for record in sorted([*folder.glob("*.dist-info"), *folder.glob("*.egg-info")]):
            found = Distribution.at(record)
            if found.read_text("METADATA") or found.read_text("PKG-INFO") or found.read_text(""):
                package = _described(found, by_conda=record.name in owned)
                packages.setdefault(package.name, package)
    return list(packages.values())


def _described(found: Distribution, *, by_conda: bool) -> PythonPackage:
    name, origin = canonicalize_name(found.name), json.loads(found.read_text("direct_url.json") or "{}")
    url, inner = "" if by_conda else origin.get("url", ""), origin.get("subdirectory", "")
    if repository := url and origin.get("vcs_info"):
        address = f"{repository['vcs']}+{url}@{repository['commit_id']}"
        if inner:
            address += f"#subdirectory={inner}"
        return PythonPackage(name, found.version, by_conda, address=address)
    if url.startswith("file://"):
        source = Path(unquote(url.removeprefix("file://")), inner)
        return PythonPackage(name, found.version, by_conda, source, bool(origin.get("dir_info", {}).get("editable")))
    return PythonPackage(name, found.version, by_conda, address=url)


def path_entries(environment: PythonEnv) -> list[Path]:
    """Folders outside it that its .pth files name."""
    files = (file for folder in environment.site_packages for file in folder.glob("*.pth"))
    folders = (Path(line.strip()) for file in files for line in read_line(file).splitlines() if line.startswith("/"))
    return [folder for folder in folders if os.path.isdir(folder) and not folder.is_relative_to(environment.prefix)]


def source_folders(environment: PythonEnv) -> list[Path]:
    """Where its editable packages are. It reads only their records, which is quick on a parallel file system."""
    records = (read_json(file) for folder in environment.site_packages for file in folder.glob("*/direct_url.json"))
    urls = [record["url"] for record in records if record.get("dir_info", {}).get("editable")]
    folders = [*(Path(unquote(url.removeprefix("file://"))) for url in urls), *path_entries(environment)]
    return [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]
