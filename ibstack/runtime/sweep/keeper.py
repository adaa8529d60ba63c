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


def _doubted(key: bytes) -> bytes:
    """A result under this key is never used."""
    return digest(b"D" + key)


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
        self._naming_files: dict[bytes, tuple[_Named, int]] = {}
        """By key, the inputs under way that may name a file, and which repeat each is."""
        if self.store.has_other_functions and not self.store.places:
            words = "another function, or of an earlier version of this one"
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
        if any(named.stamps) or any(map(looks_like_a_path, texts)):
            self._naming_files[key] = named, repeat
        return key

    def find(self, key: bytes, missing: object) -> Any:
        if (result := self.store.get(key, missing)) is not missing:
            self._naming_files.pop(key, None)
        return result

    def keep(self, keys: Sequence[bytes], pickled: bytes, failed: Collection[int]) -> None:
        final = list(map(self._final_key, keys)) if self._naming_files else list(keys)
        for place in failed:
            final[place] = NO_KEY
        if len(failed) < len(final):
            self.store.append(final, pickled)

    def _final_key(self, key: bytes) -> bytes:
        """A file that the function writes is part of the result, and will be as it is now at the next call."""
        if key not in self._naming_files:
            return key
        before, repeat = self._naming_files.pop(key)
        stamps = [
            self._files.stamp_afterwards(text, is_whole_input=before.is_whole_input)
            if stamp or looks_like_a_path(text)
            else b""
            for text, stamp in zip(before.texts, before.stamps, strict=True)
        ]
        final = _numbered(before._replace(stamps=stamps).key(), repeat)
        has_changed = any(old and old != new for old, new in zip(before.stamps, stamps, strict=True))
        # Somebody else may have changed it after the function had read it. If it happens twice, it is the function.
        return _doubted(final) if has_changed and _doubted(key) not in self.store.places else final
