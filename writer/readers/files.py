"""One input file, here or in a store."""

import gzip
import io
import os
import zlib
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO

import zstandard

from streaming.storage import Download, FileStat, LocalStore, Store, TransientError
from streaming.storage.retry import with_retries

from ..records import ConvertError

RETRIES = 4
_CODECS = {".gz": "gz", ".gzip": "gz", ".tgz": "gz", ".zst": "zst", ".zstd": "zst"}
_BUFFER = 1 << 18
# zstd unpacks to at most 32,768 times its size, so a step yields at most 64 MiB.
_ZSTD_STEP = 2048


@dataclass(frozen=True)
class InputFile:
    store: Store
    path: str
    """Inside the store."""
    name: str
    """For messages. Holds no secret."""
    stat: FileStat

    @property
    def size(self) -> int:
        """As stored."""
        return self.stat.size

    @property
    def identity(self) -> str:
        return f"{self.store.identity}/{self.path}:{self.size}:{self.stat.version}"

    @property
    def compressed(self) -> bool:
        return self._codec is not None

    @property
    def _codec(self) -> str | None:
        return _CODECS.get(os.path.splitext(self.path)[1].lower())

    @property
    def local_path(self) -> str | None:
        """Where a library can open the contents by itself, if anywhere."""
        if isinstance(self.store, LocalStore) and not self.compressed:
            return str(self.store.root / self.path)
        return None

    def open(self, start: int = 0) -> BinaryIO:
        """The contents, unpacked. Only a file that is not compressed can seek or `start` later."""
        stream = self.open_stored()
        if self._codec:
            stream = io.BufferedReader(_Unpacked(stream, self._codec, self.name), _BUFFER)
        if start:
            stream.seek(start)
        return stream

    def open_stored(self) -> BinaryIO:
        """The bytes as they are stored."""
        return io.BufferedReader(_Stored(self), _BUFFER)


class Pipe(InputFile):
    """Has no size, and can be read only once."""

    def open_stored(self) -> BinaryIO:
        return open(self.name, "rb")


def file_in(store: Store, path: str) -> InputFile:
    """Raises NotFoundError."""
    stat = with_retries(lambda: store.stat(path), RETRIES)
    return InputFile(store, path, store.url_of(path), stat)


def extension(path: str) -> str:
    """In lower case, and not counting that of the compression."""
    stem, last = os.path.splitext(path.lower())
    if last == ".tgz":
        return ".tar"
    return os.path.splitext(stem)[1] if last in _CODECS else last


class _Stored(io.RawIOBase):
    """One request for as long as reads follow each other. A cut one goes on where it stopped."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._position = 0
        self._request = ExitStack()
        self._body: Download | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position != self._position:
            self._hang_up()
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._file.size - self._position, 8 << 20)
        if wanted <= 0:
            return 0
        data = with_retries(lambda: self._read(wanted), RETRIES)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read(self, count: int) -> bytes:
        file = self._file
        try:
            if self._body is None:
                body = self._request.enter_context(file.store.open(file.path, self._position))
                known = body.stat.version and file.stat.version
                if body.stat.size != file.size or (known and body.stat != file.stat):
                    raise self._changed()
                self._body = body
            if not (data := self._body.read(count)):
                raise self._changed()
        except TransientError:
            self._hang_up()
            raise
        return data

    def _changed(self) -> ConvertError:
        return ConvertError(
            f"{self._file.name} changed while it was being read. Convert it once it is complete."
        )

    def _hang_up(self) -> None:
        self._body = None
        self._request.close()

    def close(self) -> None:
        self._hang_up()
        super().close()


class _Unpacked(io.RawIOBase):
    def __init__(self, packed: BinaryIO, codec: str, name: str) -> None:
        self._packed, self._codec, self._name = packed, codec, name
        self._read = gzip.GzipFile(fileobj=packed).read1 if codec == "gz" else self._read_zstd
        self._zstd = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame: Any = None
        self._input = b""
        self._output = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._read(len(buffer))
        except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            raise ConvertError(
                f"{self._name} is cut short, damaged or not a .{self._codec} file ({error}). "
                "Fetch it again, or correct its name."
            ) from None
        buffer[: len(data)] = data
        return len(data)

    def _read_zstd(self, count: int) -> bytes:
        # zstandard's own reader takes a file that is cut short for a whole one.
        while not (data := self._output.read(count)):
            packed, self._input = self._input or self._packed.read(_ZSTD_STEP), b""
            if not packed:
                if self._frame is not None:
                    raise EOFError("it ends inside a frame")
                break
            self._frame = self._frame or self._zstd.decompressobj()
            self._output = io.BytesIO(self._frame.decompress(packed))
            if self._frame.eof:
                self._input, self._frame = self._frame.unused_data, None
        return data

    def close(self) -> None:
        self._packed.close()
        super().close()
