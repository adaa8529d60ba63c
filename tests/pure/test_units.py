from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibstack.core import units
from ibstack.core.errors import InputError
from ibstack.core.settings.spec import KEYS


@pytest.mark.parametrize(
    ("parse", "cases"),
    [
        (units.parse_count, dict.fromkeys(["2000", "2,000", "2 000", "2_000", "2\u202f000", "2'000", "2000.0"], 2000)),
        (units.parse_count, {"010": 10, "\uff12\uff10": 20, "1,000,000": 10**6}),
        (units.parse_size, {"252 GB": 252 * 10**9, "1.5GiB": 3 * 2**29, "40G": 40 * 2**30, "2gb": 2 * 10**9}),
        (units.parse_size, {"2,000 MB": 2 * 10**9, "2e9": 2 * 10**9, "4Gi": 2**32, ".5T": 2**39, "0.1GB": 10**8}),
        (units.parse_duration, {"12:00:00": 43200, "1-12": 129600, "90m": 5400, "1h30m": 5400, "1.5 Hours": 5400}),
        (units.parse_duration, {"2-00:30": 174600, "0-01:02:03": 3723, "1h 30 min": 5400, "1w": 604800}),
    ],
)
def test_right_values(parse, cases):
    assert {text: parse(text) for text in cases} == cases


@pytest.mark.parametrize(
    ("parse", "text", "advice"),
    [
        (units.parse_count, "2.000", "2000 or as 2"),
        (units.parse_count, "2,00", "digits only"),
        (units.parse_count, "10²", "digits only"),
        (units.parse_count, "1.5", "digits only"),
        (units.parse_size, "4000", "4000MiB"),
        (units.parse_size, "0.5", "0.5GB"),
        (units.parse_size, "1,5 GB", "1.5GB or 15GB"),
        (units.parse_size, "1,500 GB", "1.500GB or 1500GB"),
        (units.parse_size, "2 GBit", "such as 2GB"),
        (units.parse_size, "-2GB", "such as 2GB"),
        (units.parse_duration, "90", "90h, 90m or 90s"),
        (units.parse_duration, "1:30", "1h30m or 1m30s"),
        (units.parse_duration, "1h30", "1h30m"),
        (units.parse_duration, "1h2h", "1h30m"),
        (units.parse_duration, "1,5h", "1h30m"),
    ],
)
def test_what_can_be_read_two_ways_is_refused_with_what_to_write(parse, text, advice):
    with pytest.raises(InputError, match=advice):
        parse(text)


@given(st.integers(0, 10**12), st.sampled_from(",_ '\xa0"))
def test_grouping_keeps_a_count(number, separator):
    assert units.parse_count(f"{number:,}".replace(",", separator)) == number


@given(st.integers(1, 10**5), st.integers(1, 4), st.sampled_from(["", " "]), st.sampled_from([str.lower, str.upper]))
def test_a_size_is_decimal_only_with_b_alone(number, power, space, case):
    sizes = [units.parse_size(case(f"{number}{space}{' KMGT'[power]}{suffix}")) for suffix in ("B", "iB", "")]
    assert sizes == [number * 1000**power, number * 1024**power, number * 1024**power]
    assert units.slurm_bytes(case(f"{number}{' KMGT'[power]}B")) == number * 1024**power


@given(st.integers(1, 2**50), st.sampled_from([1, 1000, 1024, 10**6, 2**20]))
def test_a_printed_size_reads_back(number, factor):
    assert units.parse_size(units.exact_size(number * factor)) == number * factor


@given(st.integers(0, 400 * 86400))
def test_a_printed_time_reads_back_and_slurm_gets_no_less(seconds):
    assert units.parse_duration(units.format_duration(seconds)) == seconds
    for_slurm = units.slurm_time(seconds)
    assert seconds <= units.slurm_seconds(for_slurm) == units.parse_duration(for_slurm) < seconds + 60


_NEAR_MISSES = st.text("0123456789.,:-+_ 'eEkKgGiIbBhHmMsSdD%=$\n", max_size=12) | st.text(max_size=8)
_VALUES = st.recursive(
    _NEAR_MISSES | st.integers() | st.floats() | st.booleans(),
    lambda inner: (
        st.lists(inner | st.none(), max_size=3) | st.dictionaries(_NEAR_MISSES, inner | st.none(), max_size=2)
    ),
    max_leaves=4,
)


@given(_VALUES)
def test_every_setting_reads_any_value_or_refuses_it_cleanly(value):
    for key in KEYS.values():
        with suppress(InputError):
            assert isinstance(key.kind.show(key.kind.read(value)), str)
