"""`ibstack build`: builds what is missing of an image, and puts it in the store or in a file."""

import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ibstack.core.errors import InputError
from ibstack.core.files import temporary_sibling
from ibstack.core.settings.spec import Spec
from ibstack.host.images import integrity, lookup
from ibstack.host.images.base import Base, choose_bases
from ibstack.host.images.builder import Builder
from ibstack.host.images.recipe import Recipe
from ibstack.host.images.store import Image, Name, Store


@dataclass(frozen=True)
class Built:
    image: Image
    name: Name | None
    changed: bool
    replaced: Image | None = None
    """What the name or file stood for before."""


def definition(spec: Spec) -> str:
    """The definition file; or two, where a base is built and then extended."""
    with _staged(spec) as recipe:
        if parent := _parent(spec):
            return recipe.extension_definition(parent.path)
        text = recipe.base_definition(_bases(spec, recipe)[0])
        if recipe.extends:
            text += f"\n# ---- That is built as ibstack.sif, and then extended:\n{recipe.extension_definition(Path('ibstack.sif'))}"
        return text


def build(spec: Spec, name: Name | None, output: Path | None, force: bool, progress: Callable[[str], None]) -> Built:
    if output:
        _check_output(output, name)
    with _staged(spec) as recipe:
        own, parent = Store.own(), _parent(spec)
        name = None if output else name or _default_name(spec, recipe, parent)
        wanted = _recipe_hash(recipe, parent)
        current = [output] if output else [own.link(name)] if name else []
        before = lookup.try_resolve(str(current[0].absolute()), [])
        if not force:
            if image := _made_from(wanted, current):
                return Built(image, name, changed=False)
            if name and (image := _made_from(wanted, own.images())):
                own.tag(image.path, name)
                return Built(image, name, changed=False, replaced=before)

        for warning in recipe.additions.warnings:
            progress(f"Warning: {warning}")
        builder = Builder(recipe, progress)
        if parent:
            made = builder.extension(parent.path, _identity(parent))
        elif recipe.extends:
            made = builder.extension(_base_image(spec, builder, keep=not output), recipe.base_hash())
        else:
            made = builder.base_image(_bases(spec, recipe))

        if not output:
            return Built(lookup.read_image(own.add(made, name)), name, changed=True, replaced=before)
        with temporary_sibling(output.absolute()) as partial:
            shutil.move(made, partial)
            partial.replace(output)
        return Built(lookup.read_image(output), None, changed=True, replaced=before)


@contextmanager
def _staged(spec: Spec) -> Iterator[Recipe]:
    place = os.environ.get("APPTAINER_TMPDIR") or os.environ.get("SINGULARITY_TMPDIR")
    context = Path(tempfile.mkdtemp(prefix="ibstack-build-", dir=place)).absolute()
    try:
        yield Recipe.stage(spec.build, context)
    finally:
        shutil.rmtree(context, ignore_errors=True)


def _check_output(output: Path, name: Name | None) -> None:
    if name:
        raise InputError("--name is for the store, and --output for a file.", "give one of them.")
    if not os.access(output.absolute().parent, os.W_OK):
        raise InputError(f"cannot write to {output.absolute().parent}.", "give an --output in a folder of yours.")
    if output.is_dir() or (
        output.exists() and output.suffix != ".sif" and not lookup.try_resolve(f"{output.absolute()}", [])
    ):
        raise InputError(f"{output} exists, and is not an image.", "give --output a file name that ends in .sif.")


def _parent(spec: Spec) -> Image | None:
    if not spec.build.from_:
        return None
    parent = lookup.resolve(spec.build.from_, lookup.search_path(spec))
    if parent.manifest.architecture != platform.machine():
        raise InputError(
            f"{spec.build.from_} is an image for {parent.manifest.architecture}, and this host is {platform.machine()}.",
            "extend it on a node of its own kind.",
        )
    if parent.path.is_file():
        integrity.check(parent.path)
    return parent


def _default_name(spec: Spec, recipe: Recipe, parent: Image | None) -> Name:
    """The name under which the next `ibstack submit` finds what was built."""
    is_a_name = spec.has_image and not lookup.is_path(spec.image) and not lookup.is_hash(spec.image)
    if recipe.extends and is_a_name and spec.image != "default":
        return Name.parse(spec.image)
    return Name("default" if (parent.manifest.flavour if parent else recipe.flavour.name) == "cpu" else "cuda")


def _identity(image: Image) -> str:
    """An image that was built by hand has no recipe."""
    return image.manifest.recipe or (integrity.file_hash(image.path) if image.path.is_file() else os.urandom(32).hex())


def _recipe_hash(recipe: Recipe, parent: Image | None) -> str:
    if not parent:
        return recipe.extension_hash(recipe.base_hash()) if recipe.extends else recipe.base_hash()
    # After `--from default` has replaced default, the same command finds its own result as its parent.
    if recipe.extension_hash(parent.manifest.parent) == parent.manifest.recipe:
        return parent.manifest.recipe
    return recipe.extension_hash(_identity(parent))


def _made_from(recipe_hash: str, paths: Iterable[Path]) -> Image | None:
    """The newest intact image among these that was built from this recipe."""
    images = []
    for path in paths:
        with suppress(InputError, OSError):
            if (image := lookup.read_image(path)).manifest.recipe == recipe_hash:
                integrity.check(image.path)
                images.append(image)
    return max(images, key=lambda image: image.path.stat().st_mtime, default=None)


def _base_image(spec: Spec, builder: Builder, keep: bool) -> Path:
    """Takes the base image from any store that has it. A new one is kept with no name, for the next extension."""
    for store in lookup.search_path(spec):
        with suppress(OSError):
            if image := _made_from(builder.recipe.base_hash(), store.images()):
                return image.path
    made = builder.base_image(_bases(spec, builder.recipe))
    return Store.own().add(made, None) if keep else made


def _bases(spec: Spec, recipe: Recipe) -> list[Base]:
    # The site's, before the user's own, which may hold Debian packages that are no longer wanted.
    found = (lookup.try_resolve("default", [store]) for store in reversed(lookup.search_path(spec)))
    local = next((image.path for image in found if image), None)
    return choose_bases(spec.build, local, recipe.debian)
