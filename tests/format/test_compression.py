import io
import random
import sys
import tracemalloc

import pytest
import zstandard

from streaming.format.compression import get_codec
from streaming.format.errors import FormatError

MIB = 1 << 20
STREAMING = ["zstd", "gz:1", "bz2:1", "br:1"]
ALL = [*STREAMING, "snappy"]
TEXT = b"".join(b"line %d\n" % i for i in range(60))


def unpack(spelling, packed, size, step=MIB):
    file = io.BytesIO(packed)
    data = b"".join(get_codec(spelling).decompress(lambda n: file.read(min(n, step)), size))
    assert file.tell() == len(packed)
    return data


@pytest.mark.parametrize("spelling", ALL)
def test_round_trip(spelling):
    codec = get_codec(spelling)
    assert codec.suffix == spelling.split(":")[0]
    large = random.Random(0).randbytes(MIB) + bytes(3 * MIB)
    for data, step in [(b"", 1), (TEXT, 1), (TEXT, 7), (large, MIB)]:
        assert unpack(spelling, codec.compress(data), len(data), step) == data


@pytest.mark.parametrize("spelling", ["zstd", "gz", "bz2"])
@pytest.mark.parametrize("step", [1, MIB])
def test_several_frames(spelling, step):
    parts = [TEXT, b"", bytes(2 * MIB), TEXT]
    packed = b"".join(map(get_codec(spelling).compress, parts))
    assert unpack(spelling, packed, sum(map(len, parts)), step) == b"".join(parts)


def test_zstd_skippable_frames_and_checksums():
    skippable = bytes.fromhex("502a4d18 03000000") + b"abc"
    frame = zstandard.ZstdCompressor(write_checksum=True, write_content_size=False).compress(TEXT)
    assert unpack("zstd", skippable + frame + skippable, len(TEXT)) == TEXT
    for damaged in [frame[:-1], frame[:-4], frame + skippable[:-1], frame + frame[:5]]:
        with pytest.raises(FormatError):
            unpack("zstd", damaged, len(TEXT))


@pytest.mark.parametrize("spelling", ALL)
def test_cut_padded_or_missized_data_is_refused(spelling):
    packed = get_codec(spelling).compress(TEXT)
    cases = [(packed[:end], len(TEXT)) for end in range(len(packed))]
    cases += [(packed + b"junk", len(TEXT)), (packed, len(TEXT) - 1), (packed, len(TEXT) + 1)]
    for data, size in [*cases, (b"\xff" * 50, len(TEXT)), (packed, 0), (packed, 2**32 - 1)]:
        for step in (3, MIB):
            with pytest.raises(FormatError, match="damaged"):
                unpack(spelling, data, size, step)


@pytest.mark.parametrize("spelling", ALL)
@pytest.mark.parametrize("error", [OSError("cut"), EOFError(), ValueError(), KeyboardInterrupt()])
def test_errors_of_read_pass_through(spelling, error):
    pieces = [get_codec(spelling).compress(TEXT)[:20]]

    def read(_):
        if pieces:
            return pieces.pop()
        raise error

    with pytest.raises(type(error)) as caught:
        list(get_codec(spelling).decompress(read, len(TEXT)))
    assert caught.value is error


@pytest.mark.parametrize("spelling", STREAMING)
def test_memory_is_bounded(spelling):
    codec, size = get_codec(spelling), 24 * MIB
    packed = codec.compress(bytes(size))
    tracemalloc.start()
    try:
        lengths = [len(piece) for piece in codec.decompress(io.BytesIO(packed).read, size)]
        with pytest.raises(FormatError):
            unpack(spelling, packed, 100)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(lengths) == size
    assert max(lengths) <= MIB
    assert peak < 8 * MIB


def test_snappy_does_not_trust_its_declared_length():
    with pytest.raises(FormatError, match="ends too early"):
        unpack("snappy", b"\xff\xff\xff\xff\x0f\x00a", 2**32 - 1)


@pytest.mark.parametrize("spelling", ["gzip", "zstd:0", "zstd:23", "gz:", "snappy:1", "", None])
def test_unknown_spellings(spelling):
    with pytest.raises(ValueError, match=r"zstd\[:1-22\]"):
        get_codec(spelling)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cramjam", None)
    with pytest.raises(ImportError, match="'snappy' extra"):
        get_codec("snappy").compress(b"")
