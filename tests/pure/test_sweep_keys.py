"""What a sweep takes for the same input or function, its folder's format, and its pace."""

import collections
import datetime
import functools
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibstack.runtime.sweep.fingerprints import Fingerprints
from ibstack.runtime.sweep.keeper import Keeper
from ibstack.runtime.sweep.pacing import Pacing
from ibstack.runtime.sweep.packing import Packer
from ibstack.runtime.sweep.store import Store, open_folder

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("as1;", max_size=3)
    | st.binary(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text("ab", max_size=1), inner)
    ),
    max_leaves=5,
)


def fingerprint(value):
    return Fingerprints(Packer(), None).of_definition(value)


def defined(source):
    exec(source, scope := {"__name__": "__main__"})
    return fingerprint(scope["f"])


@given(VALUES, VALUES)
def test_values_are_the_same_only_if_they_are_written_the_same(one, other):
    assert (fingerprint(one) == fingerprint(other)) == (repr(one) == repr(other))
    assert fingerprint(one) == fingerprint(eval(repr(one), {"inf": float("inf")}))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.full((2000, 3), n)[::2],
        lambda n: np.float32(n),
        lambda n: pd.DataFrame({"a": [n, 2], "b": ["x", "y"]}),
        lambda n: datetime.date(2020, 1, n),
        lambda n: collections.OrderedDict(a=n),
        lambda n: collections.namedtuple("Pair", "a b")(n, 0),
        lambda n: functools.partial(pow, exp=n),
        lambda n: np.random.default_rng(n).random,
        lambda n: {n, "a", None},
        lambda n: 10**5000 + n,
        lambda n: Path(f"/data/{n}"),
        lambda n: lambda: n,
    ],
)
def test_equal_objects_agree_and_others_differ(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


@pytest.mark.parametrize(
    "source",
    [
        "def f(x): return x + N",
        "def f(x, y=N): return y",
        "def f(x, *, y=N): return y",
        "K = N\ndef g(x): return f(K)\ndef f(x): return [g(y) for y in x]",
        "class A:\n  @property\n  def p(self): return N\nclass B(A): pass\nf = B",
        "class A:\n  def m(self, x): return self.k\nf = A(); f.k = N; f.me = f; f = f.m",
        "import functools\ndef d(g):\n  return functools.wraps(g)(lambda x: g(x))\n@d\ndef f(x): return N",
    ],
)
def test_a_function_changes_with_all_that_it_uses_and_with_nothing_else(source):
    one, two = source.replace("N", "1"), source.replace("N", "2")
    assert defined(one) == defined(f"# moved\nunused = 3\n{one}") != defined(two)


@pytest.mark.parametrize(
    "source",
    [
        "from own_package.top import f",
        "import own_package.top\nf = lambda: own_package.top.f",
        "def f():\n  from own_package import top",
    ],
)
def test_it_changes_with_the_modules_that_it_reaches(source, tmp_path, monkeypatch):
    (package := tmp_path / "own_package").mkdir()
    for name, text in {"__init__": "", "top": "def f():\n  from . import low", "low": "", "plots": ""}.items():
        (package / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        first = defined(source)
        (package / "plots.py").write_text("K = 1")
        assert defined(source) == first
        (package / "low.py").write_text("K = 1")
        assert defined(source) != first
    finally:
        for name in ("own_package", "own_package.top"):
            sys.modules.pop(name, None)


def test_a_folder_counts_by_its_files_if_it_is_the_input_or_a_data_set(tmp_path, monkeypatch):
    def keys():
        return Keeper(Path("keep"), abs, Packer(), None).keys_of(
            ["day", (1, "a.zarr/"), (1, "day"), "/", ".", "\0", 2**70]
        )

    monkeypatch.chdir(tmp_path)
    for name in ("day", "a.zarr"):
        (tmp_path / name / "inner").mkdir(parents=True)
    before = keys()
    for name in ("day", "a.zarr"):
        (tmp_path / name / "inner/0").touch()
    assert [a == b and len(a) == 16 for a, b in zip(before, keys(), strict=True)] == [False] * 2 + [True] * 5


FORMAT_1 = bytes.fromhex(
    "49425357030000000b00000000000000898ba9f7b3775db33d6a5e46"
    "616161616161616161616161616161610000000000000000000000000000000063636363636363636363636363636363"
    "80055d284b014e4b03652e"
)


def test_format_1_is_written_and_read_and_no_part_of_it_gives_a_wrong_result(tmp_path):
    def found(content):
        file.write_bytes(content)
        store = Store(tmp_path, "f", Packer().unpack)
        return [store.get(key, "missing") for key in keys]

    keys = [b"a" * 16, bytes(16), b"c" * 16]
    open_folder(tmp_path)
    (store := Store(tmp_path, "f", list)).append(keys, b"\x80\x05](K\x01NK\x03e.")
    store.close()
    (file,) = tmp_path.glob("f-*.results")
    assert (file.read_bytes(), found(FORMAT_1)) == (FORMAT_1, [1, "missing", 3])
    for place in range(len(FORMAT_1)):
        flipped = bytes([*FORMAT_1[:place], FORMAT_1[place] ^ 2, *FORMAT_1[place + 1 :]])
        assert found(FORMAT_1[:place]) == found(flipped) == ["missing"] * 3


@pytest.mark.parametrize(("seconds", "inputs_left", "has_backlog"), [(20, 10**5, True), (20, 99, False), (1, 99, True)])
def test_near_the_end_no_batch_waits_behind_a_slow_input(seconds, inputs_left, has_backlog):
    pacing = Pacing()
    pacing.threads, pacing.inputs_left = 32, inputs_left
    pacing.note_batch(1, seconds, 10)
    assert (pacing.has_room(31, 0), pacing.has_room(32, 0)) == (True, has_backlog)
