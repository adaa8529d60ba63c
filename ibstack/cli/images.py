"""images, and its subcommands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ibstack.cli.options import JsonFlag, takes_settings
from ibstack.cli.output import print_json, print_remark, table
from ibstack.core.errors import IbstackError, InputError
from ibstack.core.settings import value_types
from ibstack.core.units import format_size

if TYPE_CHECKING:
    from ibstack.core.manifest import Manifest
    from ibstack.host.images.image_listing import Entry
    from ibstack.host.images.pruning import Verdict
    from ibstack.host.images.store import Store
    from ibstack.host.settings.layers import Settings

app = typer.Typer(
    help="List, share, sign and remove images.\n\nExample: ibstack images publish default --store /shared/images",
    rich_markup_mode=None,
)

_IMAGE_HELP = "NAME, NAME:TAG, sha256:HASH or a file."
ImageArgument = Annotated[str, typer.Argument(help=_IMAGE_HELP, show_default=False)]
OptionalImage = Annotated[str | None, typer.Argument(help=f"{_IMAGE_HELP} Default: the one that submit would run.")]
SearchedStore = Annotated[Path | None, typer.Option("--store", metavar="DIR", help="Look in this store only.")]
ChangedStore = Annotated[Path | None, typer.Option("--store", metavar="DIR", help="The store.  [default: your own]")]


def _existing_store(folder: Path | None) -> Store:
    from ibstack.host.images.store import Store

    store = Store.at(folder) if folder else Store.own()
    if folder and not (store.path / "store.json").exists():
        raise InputError(f"{folder} is not an image store.", "`ibstack images publish IMAGE --store DIR` makes one.")
    return store


def _searched(settings: Settings, folder: Path | None) -> list[Store]:
    from ibstack.host.images.lookup import search_path

    return [_existing_store(folder)] if folder else search_path(settings.spec)


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: JsonFlag = False) -> None:
    if not context.invoked_subcommand:
        from ibstack.host.settings import layers

        _print_stores(_searched(layers.load(), None), as_json)


@app.command("list")
@takes_settings()
def list_images(settings: Settings, store: SearchedStore = None, as_json: JsonFlag = False) -> None:
    """List the images of every store, in the order of search.

    Example: ibstack images list
    """
    _print_stores(_searched(settings, store), as_json)


def _print_stores(stores: list[Store], as_json: bool) -> None:
    from ibstack.host.images.image_listing import contents

    listed = {}
    for store in stores:
        try:
            listed[store.path] = contents(store)
        except OSError as error:
            print_remark(f"Cannot read the store {store.path}: {error.strerror}.")
    if as_json:
        print_json([image for images in listed.values() for image in images])
    elif not any(listed.values()):
        print_remark("There are no images. Build one with `ibstack build`, or name a store in IBSTACK_IMAGES.")
    else:
        header = ("NAME", "SHA256", "SIZE", "ADDED", "CONTENTS")
        tables = (f"{path}\n{table([header, *map(_row, images)])}" for path, images in listed.items() if images)
        print("\n\n".join(tables))


def _row(image: Entry) -> list[str]:
    notes = [image.problem or ""]
    if manifest := image.manifest:
        notes = [manifest.flavour]
        if not manifest.is_foreign:
            notes += [manifest.architecture, "Python {python}, Dask {dask}".format(**manifest.versions)]
        if manifest.additions:
            notes.append("extended")
        if image.signed:
            notes.append("signed")
        if image.readers != "everyone":
            notes.append(f"{image.readers} only")
    size = format_size(image.size) if image.size else "-"
    names = ", ".join(image.names) or "(no name)"
    return [names, (image.sha256 or "-")[:12], size, (image.added or "-")[:10], ", ".join(notes)]


@app.command()
@takes_settings()
def inspect(
    settings: Settings,
    image: OptionalImage = None,
    store: SearchedStore = None,
    packages: Annotated[bool, typer.Option("--packages", help="List every package.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show an image's manifest.

    Example: ibstack images inspect default --packages
    """
    from ibstack.host.images import lookup
    from ibstack.host.images.image_listing import describe

    holder, found = lookup.locate(image or settings.spec.image, _searched(settings, store))
    loaded = lookup.read_image(found, may_be_foreign=True)
    facts = describe(loaded.path, holder)
    if as_json:
        print_json(facts)
    elif packages:
        lists = loaded.manifest.packages.items()
        print(table((source, name, version) for source, versions in lists for name, version in versions.items()))
    else:
        print(table((f"{label}:", text) for label, text in _summary(facts, loaded.manifest) if text))


def _summary(facts: Entry, manifest: Manifest) -> Iterator[tuple[str, str]]:
    yield "Names", ", ".join(facts.names)
    yield "Path", facts.path
    yield "Size", format_size(facts.size or 0)
    yield "Added", f"{facts.added} by {facts.owner}, readable by {facts.readers}"
    yield "Signed", "yes; `ibstack images verify --key` tells by whom" if facts.signed else "no"
    if manifest.is_foreign:
        yield "Kind", "not built by ibstack, so it has no manifest"
        return
    yield "Kind", f"{manifest.flavour}, {manifest.architecture}"
    yield "Versions", ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    yield "Verbs", f"{manifest.verbs_stack}; UCX modules {', '.join(manifest.transports)}"
    for protocol, reason in manifest.unavailable_protocols.items():
        yield "Cannot run", f"protocol {protocol}: {reason}"
    yield "Additions", "; ".join(manifest.additions)
    yield "Packages", ", ".join(f"{len(versions)} {source}" for source, versions in manifest.packages.items())


@app.command()
@takes_settings()
def path(settings: Settings, image: OptionalImage = None, store: SearchedStore = None) -> None:
    """Print an image's path, which a later publish leaves alone.

    Example: apptainer exec "$(ibstack images path)" python job.py
    """
    from ibstack.host.images.lookup import resolve

    print(resolve(image or settings.spec.image, _searched(settings, store), may_be_foreign=True).path)


@app.command()
@takes_settings()
def publish(
    settings: Settings,
    image: ImageArgument,
    store: ChangedStore = None,
    name: Annotated[str | None, typer.Option(metavar="NAME[:TAG]", help="Its name there.  [default: the same]")] = None,
    group: Annotated[str | None, typer.Option("--group", metavar="GROUP", help="Only this group may read it.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="Sign the copy with this private PEM key.")] = None,
) -> None:
    """Copy an image into a store, for every account to read.

    Example: ibstack images publish default --store /shared/images --name dask
    """
    from ibstack.host.images import lookup, publishing
    from ibstack.host.images.store import Name, Store, readers
    from ibstack.host.interrupts import signals_as_interrupts

    source = lookup.resolve(image, _searched(settings, None), may_be_foreign=True).path
    target = Store.at(store) if store else Store.own()
    new_name = Name.new(name if name is not None else Path(image).stem if lookup.is_path(image) else image)
    with signals_as_interrupts():
        published = publishing.publish(source, target, new_name, group, key)
    print_remark(f"Published {new_name} in {target.path}, readable by {readers(published.stat())}.")
    if closed := publishing.closed_folder(target, group):
        print_remark(f"But other accounts may be unable to enter {closed}: `chmod o+x` on it lets them.")
    print(published)


@app.command()
@takes_settings()
def tag(
    settings: Settings,
    image: ImageArgument,
    name: Annotated[str, typer.Argument(help="The further NAME or NAME:TAG.", show_default=False)],
    store: ChangedStore = None,
) -> None:
    """Give an image of a store another name there.

    Example: ibstack images tag default default:paper
    """
    from ibstack.host.images.store import Name

    new_name = Name.new(name)
    holder, found = _in_changed_store(settings, image, store)
    holder.tag(found, new_name)
    print_remark(f"{new_name} now points at {found.stem[:12]}.")


def _in_changed_store(settings: Settings, image: str, folder: Path | None) -> tuple[Store, Path]:
    """A shared store is changed only when it is named."""
    from ibstack.host.images import lookup

    store = _existing_store(folder)
    holder, found = lookup.locate(image, _searched(settings, folder))
    target = store.target(found) or found
    if holder and holder != store:
        raise InputError(f"{image} is in {holder.path}, not in your own store.", f"add --store {holder.path}.")
    if not holder or target.parent != store.by_hash:
        raise InputError(f"{image} is a file, not an image of the store.", "give a name that `ibstack images` lists.")
    return store, target


@app.command()
@takes_settings()
def remove(settings: Settings, image: ImageArgument, store: ChangedStore = None) -> None:
    """Remove a name, and prune its image if that was the last. A hash stands for all of an image's names.

    Example: ibstack images remove default:paper
    """
    from ibstack.host.images import lookup, pruning
    from ibstack.host.images.store import Name

    holder, found = _in_changed_store(settings, image, store)
    its_names = [name for name, target in holder.names().items() if target == found]
    for name in its_names if lookup.is_hash(image) else [Name.parse(image)]:
        holder.untag(name)
        print(f"Removed the name {name}.")
    _report(pruning.prune(holder, pruning.default_grace(holder), only=found), "Removed")


@app.command()
def prune(
    store: ChangedStore = None,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long they must have had no name.  [default: 14d; in your own store 0]"),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Remove images that have no name, unless a run of yours uses them.

    Example: ibstack images prune --store /shared/images --older-than 7d
    """
    from ibstack.host.images import pruning

    holder = _existing_store(store)
    grace = (
        pruning.default_grace(holder) if older_than is None else value_types.duration(optional=True).read(older_than)
    )
    if older_than and not grace and not older_than.startswith("0"):
        raise InputError(f"--older-than {older_than} is not a time.", "write 0, or a time such as 7d.")
    if not _report(pruning.prune(holder, grace, dry_run=dry_run), "Would remove" if dry_run else "Removed"):
        print(f"Nothing to prune in {holder.path}.")
    print_remark("Other users' runs are private, and clients started by hand leave no record: ibstack cannot know")
    print_remark("which images they use. --older-than should be longer than any job can queue and run.")


def _report(verdicts: Iterable[Verdict], verb: str) -> int:
    count = 0
    for verdict in verdicts:
        what = verdict.path.name if verdict.path.suffix == ".part" else f"sha256:{verdict.path.stem[:12]}"
        what += f" ({format_size(verdict.size)})"
        print(f"Kept {what}: {verdict.kept_because}." if verdict.kept_because else f"{verb} {what}.")
        count += 1
    return count


@app.command()
@takes_settings()
def sign(
    settings: Settings,
    image: ImageArgument,
    key: Annotated[Path, typer.Option(metavar="FILE", help="A private PEM key.", show_default=False)],
    store: ChangedStore = None,
) -> None:
    """Sign an image, in place of any earlier signature.

    Example: ibstack images sign default --key key.pem
    """
    from ibstack.host.images import lookup, publishing
    from ibstack.host.interrupts import signals_as_interrupts

    stores = [] if lookup.is_path(image) else [_in_changed_store(settings, image, store)[0]]
    with signals_as_interrupts():
        print(publishing.sign(image, stores, key))


@app.command()
@takes_settings()
def verify(
    settings: Settings,
    image: OptionalImage = None,
    store: SearchedStore = None,
    key: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A public PEM key.  [default: trusted_keys]")
    ] = None,
) -> None:
    """Check an image's whole hash, and its signature if there is a key to check it with.

    Example: ibstack images verify default --key pub.pem
    """
    from ibstack.host.container.apptainer import Apptainer
    from ibstack.host.images import integrity, lookup, signing

    image, keys = image or settings.spec.image, key or settings.spec.trusted_keys
    found = lookup.locate(image, _searched(settings, store))[1]
    try:
        file = lookup.read_image(found, may_be_foreign=True).path
        hashed = integrity.verify(file)
        if keys:
            signing.check_signature(file, keys, Apptainer.find(), afresh=True)
    except InputError as error:
        # The request was sound, and the check failed.
        raise IbstackError(error.message, error.hint, excerpt=error.excerpt) from error
    if not hashed and not keys:
        raise IbstackError(f"{image} was built by hand, and holds no hash to check.", "publish it, or sign it.")
    print(f"{image} is intact" + (", and signed with a trusted key." if keys else ". No signature was checked."))


@app.command()
@takes_settings()
def module(
    settings: Settings,
    image: Annotated[str, typer.Argument(help="NAME or NAME:TAG.", show_default=False)],
    store: SearchedStore = None,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write DIR/ibstack-NAME/TAG.lua.  [default: print it]")
    ] = None,
) -> None:
    """Write an Lmod modulefile that makes an image its user's default.

    Example: ibstack images module dask --store /shared/images --output /shared/modules
    """
    from ibstack.host.images import lookup, modulefile
    from ibstack.host.images.store import Name

    name = Name.parse(image)
    holder, found = lookup.locate(image, _searched(settings, store))
    assert holder
    text = modulefile.modulefile(holder, name, lookup.read_image(found).manifest)
    print(f"{modulefile.install(text, output, name)}\n" if output else text, end="")
