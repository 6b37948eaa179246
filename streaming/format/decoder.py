"""Decoding many samples of one schema at a time, a column at a time."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from operator import add, itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray as Array

from streaming.format.encodings import Bytes, Encoding, Int, NDArray, Scalar, Str, get_encoding
from streaming.format.errors import FormatError
from streaming.format.index import Schema
from streaming.format.shard_layout import Span

Buffers = Sequence[Any]
"""For each sample, the bytes or the map that holds it."""

_ReadColumn = Callable[[Buffers, Sequence[int], Sequence[int]], Any]

_unpack_int = struct.Struct("<q").unpack_from
_first = itemgetter(0)


class Decoder:
    """Every value that it hands out owns its memory."""

    def __init__(self, schema: Schema) -> None:
        self.names = schema.column_names
        self._sizes = schema.column_sizes
        lengths = struct.Struct(f"<{self._sizes.count(None)}I")
        self._lengths_size, self._unpack_lengths = lengths.size, lengths.unpack_from
        encodings = [get_encoding(spelling) for spelling in schema.column_encodings]
        for name, encoding, size in zip(self.names, encodings, self._sizes, strict=True):
            if encoding.size not in (None, size):
                raise FormatError(f"column {name!r} has size {size}, but needs {encoding.size}")
        self._values = [_values_reader(encoding) for encoding in encodings]
        self._stacked = [_stacked_reader(encoding) for encoding in encodings]

    def samples(self, buffers: Buffers, spans: Sequence[Span]) -> list[dict[str, Any]]:
        samples: list[dict[str, Any]] = [{} for _ in spans]
        for name, values in self._read(self._values, buffers, spans).items():
            for sample, value in zip(samples, values, strict=False):
                sample[name] = value
        return samples

    def columns(self, buffers: Buffers, spans: Sequence[Span]) -> dict[str, Any]:
        """Numbers and arrays of one shape as one array per column, and all else as a list."""
        return self._read(self._stacked, buffers, spans)

    def _read(
        self, readers: list[_ReadColumn], buffers: Buffers, spans: Sequence[Span]
    ) -> dict[str, Any]:
        edges = self._edges(buffers, spans)
        columns = {}
        for number, (name, read) in enumerate(zip(self.names, readers, strict=True)):
            try:
                columns[name] = read(buffers, edges[number], edges[number + 1])
            except (FormatError, UnicodeDecodeError) as error:
                raise FormatError(f"column {name!r}: {error}") from error
        return columns

    def _edges(self, buffers: Buffers, spans: Sequence[Span]) -> list[list[int]]:
        """Where each column starts in every sample, and then where the samples end."""
        begins, ends = zip(*spans, strict=False)
        try:
            lengths = zip(*map(self._unpack_lengths, buffers, begins), strict=False)
        except struct.error:
            raise FormatError("the sample is too short to hold its columns' lengths") from None
        skip = self._lengths_size
        edges = [[begin + skip for begin in begins]]
        for size in self._sizes:
            if size is None:
                edges.append(list(map(add, edges[-1], next(lengths))))
            else:
                edges.append([edge + size for edge in edges[-1]])
        if tuple(edges[-1]) != ends:
            raise FormatError("its columns' lengths do not add up to the sample's length")
        return edges


def _values_reader(encoding: Encoding) -> _ReadColumn:
    # By exact type: a user's subclass has a `decode` of its own.
    if type(encoding) is Bytes:
        return _bytes
    if type(encoding) is Str:
        return _strings
    if type(encoding) is Int:
        return _ints
    if type(encoding) is Scalar:
        return lambda *cells: list(_numbers(encoding.dtype, *cells))
    if type(encoding) is NDArray:
        return partial(_arrays, encoding)
    return partial(_decoded, encoding)


def _stacked_reader(encoding: Encoding) -> _ReadColumn:
    if type(encoding) is Int:
        return partial(_numbers, np.dtype(np.int64))
    if type(encoding) is Scalar:
        return partial(_numbers, encoding.dtype)
    if type(encoding) is NDArray:
        return partial(_stacked_arrays, encoding)
    return _values_reader(encoding)


def _bytes(buffers: Buffers, begins: Sequence[int], ends: Sequence[int]) -> list[bytes]:
    return [data[begin:end] for data, begin, end in zip(buffers, begins, ends, strict=False)]


def _strings(buffers: Buffers, begins: Sequence[int], ends: Sequence[int]) -> list[str]:
    return [data[a:z].decode() for data, a, z in zip(buffers, begins, ends, strict=False)]


def _ints(buffers: Buffers, begins: Sequence[int], ends: Sequence[int]) -> list[int]:
    return list(map(_first, map(_unpack_int, buffers, begins)))


def _numbers(
    dtype: np.dtype[Any], buffers: Buffers, begins: Sequence[int], ends: Sequence[int]
) -> Array[Any]:
    return np.frombuffer(bytearray().join(_bytes(buffers, begins, ends)), dtype)


def _decoded(
    encoding: Encoding, buffers: Buffers, begins: Sequence[int], ends: Sequence[int]
) -> list[Any]:
    return list(map(encoding.decode, _bytes(buffers, begins, ends)))


def _common_layout(
    encoding: NDArray, buffers: Buffers, begins: Sequence[int], ends: Sequence[int]
) -> tuple[np.dtype[Any], tuple[int, ...], list[int]] | None:
    """The dtype, the shape and where each array's values start, if all arrays are alike."""
    length = ends[0] - begins[0]
    if [begin + length for begin in begins] != ends:
        return None
    dtype, shape, header_size = encoding.layout(memoryview(buffers[0])[begins[0] : ends[0]])
    starts = [begin + header_size for begin in begins]
    if header_size and len(set(_bytes(buffers, begins, starts))) > 1:
        return None
    return dtype, shape, starts


def _arrays(
    encoding: NDArray, buffers: Buffers, begins: Sequence[int], ends: Sequence[int]
) -> list[Array[Any]]:
    layout = _common_layout(encoding, buffers, begins, ends)
    if layout is None:
        return _decoded(encoding, buffers, begins, ends)
    dtype, shape, starts = layout
    view = np.ndarray
    return [view(shape, dtype, data, at).copy() for data, at in zip(buffers, starts, strict=False)]


def _stacked_arrays(
    encoding: NDArray, buffers: Buffers, begins: Sequence[int], ends: Sequence[int]
) -> Array[Any] | list[Array[Any]]:
    layout = _common_layout(encoding, buffers, begins, ends)
    if layout is None:
        return _decoded(encoding, buffers, begins, ends)
    dtype, shape, starts = layout
    values = [memoryview(data)[a:z] for data, a, z in zip(buffers, starts, ends, strict=False)]
    return np.ndarray((len(values), *shape), dtype, bytearray().join(values))
