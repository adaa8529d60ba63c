"""The user's own modules, and the others of them that each imports. Nothing is imported to find out."""

import ast
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution
from pathlib import Path

from ibstack.runtime.sweep.batch import digest_of_file

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def find_spec(name: str) -> ModuleSpec | None:
    if spec := getattr(sys.modules.get(name), "__spec__", None):
        return spec  # type: ignore[no-any-return]
    parent = name.rpartition(".")[0]
    with suppress(ImportError, ValueError, KeyError):
        if not parent:
            return importlib.util.find_spec(name)
        if (package := find_spec(parent)) and package.submodule_search_locations:
            return PathFinder.find_spec(name, list(package.submodule_search_locations))
    return None


class UserModules:
    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        """Of the files of all that have been reached."""
        self._imports: dict[str, set[str]] = {}

    def reached_from(self, name: str) -> dict[str, str]:
        """The digests of this module, of its packages and of all that they import, as far as they are the user's."""
        seen, waiting = set[str](), [name]
        while waiting:
            if (module := waiting.pop()) and module not in seen:
                seen.add(module)
                if module not in self._imports:
                    self._imports[module] = self._read(module)
                waiting += [module.rpartition(".")[0], *self._imports[module]]
        return {module: self.digests[module] for module in sorted(seen) if module in self.digests}

    def _read(self, name: str) -> set[str]:
        spec = None if name.partition(".")[0] in ("ibstack", "__main__") else find_spec(name)
        if not spec or not spec.has_location or not spec.origin or not self._is_users(name, Path(spec.origin)):
            return set()
        try:
            content = spec.loader.get_data(spec.origin)  # type: ignore[union-attr]
        except AttributeError:  # such as pytest's loader
            content = Path(spec.origin).read_bytes()
        except OSError:
            return set()
        self.digests[name] = digest_of_file(content)
        try:
            return set(_imported_names(ast.parse(content), spec.parent or ""))
        except (SyntaxError, ValueError):  # compiled
            return set()

    def _is_users(self, name: str, file: Path) -> bool:
        if _LIBRARY_FOLDERS.intersection(file.parts):
            return name.partition(".")[0] in self._installed_from_source
        return not file.is_relative_to(sysconfig.get_path("stdlib"))

    @cached_property
    def _installed_from_source(self) -> set[str]:
        """The top-level names of what pip has installed from a folder or a repository, and not from an index."""
        names = set()
        for folder in (Path(entry) for entry in sys.path if os.path.basename(entry) in _LIBRARY_FOLDERS):
            for origin in folder.glob("*.dist-info/direct_url.json"):
                package = Distribution.at(origin.parent)
                if (package.read_text("INSTALLER") or "").strip() != "conda":
                    names |= {file.parts[0].partition(".")[0] for file in package.files or ()}
        return names


def _imported_names(tree: ast.AST, package: str) -> Iterator[str]:
    """Those inside functions too. A name after `from ... import` may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from (a.value for a in node.args[:1] if isinstance(a, ast.Constant) and isinstance(a.value, str))
