"""A sample's values to its bytes."""

import struct
from collections.abc import Mapping
from typing import Any

from streaming.format.encoding_base import Encoding, show
from streaming.format.encodings import Bytes, Pickle, UnknownEncodingError, get_encoding

MAX_SHARD_BYTES = 2**32 - 1
"""Offsets have 32 bits, and the last one is the file's length."""


class SampleError(ValueError):
    """A sample was refused, and none of it was written.

    `sample` counts calls of `write` from 0. `column` is None if no single column is at fault.
    `reason` is the cause and the cure, without those two.
    """

    def __init__(self, sample: int, column: str | None, reason: str) -> None:
        super().__init__(sample, column, reason)
        self.sample, self.column, self.reason = sample, column, reason

    def __str__(self) -> str:
        column = "" if self.column is None else f", column {self.column!r}"
        return f"Sample {self.sample}{column}: {self.reason}."


class MissingColumnError(SampleError, KeyError):
    """A sample has no value for a column."""


class SampleEncoder:
    """The encodings of one schema. `names`, `spellings` and `sizes` are in stored order."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        if not (
            isinstance(columns, Mapping) and columns and all(isinstance(n, str) for n in columns)
        ):
            raise ValueError(
                "columns must map at least one name to its encoding, as in {'text': 'str'}. "
                f"Got {show(columns)}."
            )
        self.names = sorted(columns)
        self.spellings = [columns[name] for name in self.names]
        self._encodings: dict[str, Encoding] = {}
        for name in self.names:
            try:
                self._encodings[name] = get_encoding(columns[name])
            except UnknownEncodingError as error:
                raise UnknownEncodingError(f"Column {name!r}: {error}") from None
        self.sizes = [encoding.size for encoding in self._encodings.values()]
        self._steps = [
            (name, encoding.encode, encoding.size, _payload_types(encoding))
            for name, encoding in self._encodings.items()
        ]
        self._lengths = struct.Struct(f"<{self.sizes.count(None)}I")
        self._fixed_size = self._lengths.size + sum(size or 0 for size in self.sizes)

    def encode(self, sample: Mapping[str, Any], number: int) -> tuple[list[bytes], int]:
        """The sample's bytes in pieces, and their total length. Raises SampleError.

        The pieces are immutable, so the caller may go on to reuse its arrays and buffers.
        """
        pieces, lengths = [b""], []
        total = self._fixed_size
        for name, encode, size, payload_types in self._steps:
            try:
                value = sample[name]
            except (LookupError, TypeError) as error:
                raise _lookup_error(sample, number, name) from error
            try:
                if isinstance(value, payload_types):
                    payload = self._ready_payload(name, value)
                else:
                    payload = encode(value)
                    if type(payload) is not bytes:
                        payload = memoryview(payload).tobytes()
            except (ImportError, MemoryError):
                raise  # not this sample's fault, so a caller must not skip it and go on
            except Exception as error:
                raise SampleError(number, name, str(error).rstrip(".") or repr(error)) from error
            length = len(payload)
            if size is None:
                lengths.append(length)
                total += length
            elif length != size:
                reason = f"its encoding gave {length} bytes but declares size {size}. Correct that"
                raise SampleError(number, name, reason)
            pieces.append(payload)
        if total <= MAX_SHARD_BYTES:  # or the caller refuses it by its length
            pieces[0] = self._lengths.pack(*lengths)
        return pieces, total

    def _ready_payload(self, name: str, value: Any) -> bytes:
        payload = bytes(value)
        try:
            self._encodings[name]._check_payload(payload)
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            raise ValueError(
                "bytes are stored as they are, and these could not be read back as "
                f"{self.spellings[self.names.index(name)]!r} ({error}). "
                "Pass the value itself, or use the encoding 'bytes'"
            ) from error
        return payload


def _payload_types(encoding: Encoding) -> tuple[type, ...]:
    """The types of value that are taken to be encoded already."""
    if type(encoding) is Bytes:
        return ()
    is_ours = type(encoding).__module__.startswith("streaming.format.")
    if is_ours and not isinstance(encoding, Pickle):
        return (bytes, bytearray, memoryview)
    return (bytes,)


def _lookup_error(sample: Any, number: int, name: str) -> SampleError:
    if not hasattr(sample, "keys"):
        return SampleError(number, None, f"expected a dict of columns, got {show(sample)}")
    return MissingColumnError(
        number,
        name,
        f"it is missing; the sample has {show(list(sample.keys()))}. "
        "Add it, or leave it out of the columns",
    )
