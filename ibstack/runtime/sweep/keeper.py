"""Gives each input its key, finds the results that are kept, and keeps new ones."""

import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Future

from ibstack.core.errors import InputError
from ibstack.runtime.sweep.fingerprints import INTEGER, Fingerprints, digest
from ibstack.runtime.sweep.named_files import NamedFiles, looks_like_a_path
from ibstack.runtime.sweep.packing import Packer
from ibstack.runtime.sweep.store import KEY_BYTES, NO_KEY, Store, open_folder


class _Named(NamedTuple):
    """An input, and the files that it may name."""

    description: bytes
    texts: list[str]
    stamps: list[bytes]
    is_whole_input: bool

    def key(self) -> bytes:
        if any(self.stamps):
            return digest(b"\0".join((b"F", digest(self.description), *self.stamps)))
        return self.description if len(self.description) == KEY_BYTES else digest(self.description)


def _numbered(key: bytes, repeat: int) -> bytes:
    return digest(b"R%d;%s" % (repeat, key)) if repeat else key


class Keeper:
    def __init__(self, folder: Path, function: object, packer: Packer, value_of: Callable[[Future[Any]], Any]):
        open_folder(folder)
        self._fingerprints, self._files = Fingerprints(packer, value_of), NamedFiles(str(folder))
        try:
            fingerprint = self._fingerprints.of_definition(function)
        except (RecursionError, TypeError) as error:
            raise InputError(
                f"the function cannot be told from others, so its results cannot be kept: {error}.",
                "define it in a module, and let it load its data itself.",
            ) from error
        self.store = Store(folder, fingerprint.hex(), packer.unpack)
        self.modules = self._fingerprints.modules.digests
        self._seen: set[bytes] = set()
        self._repeats: dict[bytes, int] = {}
        self._may_write: dict[bytes, tuple[_Named, int]] = {}
        """By key, the inputs under way that name a file which is not there yet, and which repeat each is."""
        if self.store.has_other_functions and not self.store.places:
            words = "another function, or of this one before it, its variables or its modules changed"
            print(f"Note: {folder} has results of {words}. They are not used.", file=sys.stderr, flush=True)

    def keys_of(self, inputs: list[Any]) -> list[bytes]:
        """An input that comes again gets another key, since a random function must give each its own result."""
        if set(map(type, inputs)) == {int}:
            keys = list(map(INTEGER.__mod__, inputs))
            distinct = set(keys)
            if (
                sum(map(len, distinct)) == KEY_BYTES * len(keys) == KEY_BYTES * len(distinct)
                and not distinct & self._seen
            ):
                self._seen |= distinct
                return keys
        return list(map(self._key_of, inputs))

    def _key_of(self, item: Any) -> bytes:
        try:
            description, texts = self._fingerprints.of_input(item)
        except Exception:  # It cannot be pickled either, and fails when it is to be sent.
            return NO_KEY
        is_whole = len(texts) == 1 and (isinstance(item, str) or hasattr(item, "__fspath__"))
        named = _Named(description, texts, [self._files.stamp(t, is_whole_input=is_whole) for t in texts], is_whole)
        key, repeat = named.key(), 0
        if key in self._seen:
            repeat = self._repeats[key] = self._repeats.get(key, 0) + 1
        self._seen.add(key)
        key = _numbered(key, repeat)
        if any(looks_like_a_path(text) and not stamp for text, stamp in zip(texts, named.stamps, strict=True)):
            self._may_write[key] = named, repeat
        return key

    def keep(self, keys: Sequence[bytes], pickled: bytes, failed: Collection[int]) -> None:
        final = list(map(self._with_written_files, keys)) if self._may_write else list(keys)
        for place in failed:
            final[place] = NO_KEY
        if len(failed) < len(final):
            self.store.append(final, pickled)

    def _with_written_files(self, key: bytes) -> bytes:
        """A file that has appeared meanwhile is the function's output, and will be there at the next call."""
        if key not in self._may_write:
            return key
        named, repeat = self._may_write.pop(key)
        stamps = [
            self._files.fresh_stamp(text, is_whole_input=named.is_whole_input)
            if looks_like_a_path(text) and not stamp
            else stamp
            for text, stamp in zip(named.texts, named.stamps, strict=True)
        ]
        return _numbered(named._replace(stamps=stamps).key(), repeat)
