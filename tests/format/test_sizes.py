import numpy as np
import pytest

from streaming.format.sizes import format_bytes, parse_bytes, parse_count


def test_bytes():
    for text in ["64mb", " 64 MB ", "64MiB", "64m", "0.0625gb", "67108864b", 2**26, 2**26 + 0.5]:
        assert parse_bytes(text, "limit") == 2**26
    assert parse_bytes("1.1kb", "limit") == 1126
    assert parse_bytes("1yb", "limit") == 2**80


def test_counts():
    given = ["10k", "1.001K", "2b", "1t", "1e3", "1_000", np.int64(5), "0"]
    expected = [10_000, 1001, 2 * 10**9, 10**12, 1000, 1000, 5, 0]
    assert [parse_count(value, "n") for value in given] == expected


@pytest.mark.parametrize("parse", [parse_bytes, parse_count])
def test_refusals_name_the_option(parse):
    for value in ["", "k", "1.5", "1,5k", "-1k", -1, "1e999999k", "1x", np.nan, np.inf, True, None]:
        with pytest.raises(ValueError, match="the_option must be"):
            parse(value, "the_option")


def test_format_bytes():
    sizes = [0, 1023, 1536, 2**26]
    assert list(map(format_bytes, sizes)) == ["0 B", "1023 B", "1.5 KiB", "64 MiB"]
