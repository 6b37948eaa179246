"""Images, audio and video: a sample for each file, stored as it is."""

import hashlib
import io
import posixpath
from collections.abc import Iterator
from typing import Any

from streaming._extras import require
from streaming.format.encodings import get_encoding

from ..records import Record, RecordError
from .files import InputFile, extension
from .options import ReadOptions
from .piece import MAX_BINARY_BYTES, TOO_LARGE, Piece


def media_pieces(
    files: list[InputFile], kind: str, options: ReadOptions, piece_bytes: int
) -> list[Piece]:
    encoding = "bytes"
    if kind == "image":
        # Both decode any image file, in mosaicml-streaming too.
        encoding = "png" if all(extension(file.path) == ".png" for file in files) else "jpeg"
    groups: list[list[InputFile]] = []
    size = piece_bytes
    for file in files:
        if size >= piece_bytes:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.size
    return [MediaPiece(group, kind, encoding, options) for group in groups]


def image_value(data: bytes, encoding: str) -> Any:
    """What a column of that encoding takes for an image file. Raises ValueError for a bad file."""
    if encoding == "bytes":
        return data
    get_encoding("jpeg").decode(data)
    if encoding in ("jpeg", "png"):
        return data
    image = require("PIL.Image", extra="images", purpose="An image column").open(io.BytesIO(data))
    try:
        image.load()
    except OSError as error:
        raise ValueError(f"the image file cannot be read: {error}") from error
    return image


class MediaPiece(Piece):
    def __init__(
        self, files: list[InputFile], kind: str, encoding: str, options: ReadOptions
    ) -> None:
        self.name, self.size = files[0].name, sum(file.size for file in files)
        self.identity = hashlib.sha256(ascii([f.identity for f in files]).encode()).hexdigest()
        self._files, self._kind, self._options = files, kind, options
        self._encoding = options.columns.get(kind, encoding)

    def columns(self) -> dict[str, str]:
        columns = {self._kind: self._encoding, "label": "str", "path": "str"}
        return {name: columns[name] for name in columns if self._options.keeps(name)}

    def encoded(self) -> frozenset[str]:
        copied = self._encoding in ("jpeg", "png", "bytes") and self._options.keeps(self._kind)
        return frozenset([self._kind] if copied else [])

    def records(self) -> Iterator[Record | RecordError]:
        for file in self._files:
            label = posixpath.basename(posixpath.dirname(file.store.url_of(file.path)))
            values: dict[str, Any] = {"label": label, "path": file.path}
            if self._options.keeps(self._kind):
                data = None
                if file.size <= MAX_BINARY_BYTES:
                    with file.open() as stream:
                        data = stream.read(MAX_BINARY_BYTES + 1 if file.compressed else file.size)
                try:
                    values[self._kind] = self._value(data)
                except ValueError as error:
                    yield RecordError(f"{file.name}: {error}")
                    continue
            kept = {name: value for name, value in values.items() if self._options.keeps(name)}
            yield Record(file.name, 1, file.size, kept, "sample")

    def _value(self, data: bytes | None) -> Any:
        if data is None or len(data) > MAX_BINARY_BYTES:
            raise ValueError(TOO_LARGE)
        try:
            if not data:
                raise ValueError("the file is empty")
            return image_value(data, self._encoding) if self._kind == "image" else data
        except ValueError as error:
            raise ValueError(f"{error}. Replace it, or pass --on-error skip.") from error
