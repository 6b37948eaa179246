"""Input files: which format each has, and its records."""

import codecs
import io
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from .jsonl import parse_line
from .records import MAX_RECORD_CHARACTERS, ConvertError, Record, RecordError, bad_record

_FORMATS = {
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".md": "text",
    ".text": "text",
    ".txt": "text",
}
_TOO_LONG = f"the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it."


@dataclass(frozen=True)
class Input:
    path: str
    size: int
    format: str
    sample_by: str
    encoding: str

    def records(self) -> Iterator[Record | RecordError]:
        """Every record in order, with an error in the place of each bad one."""
        codec = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        # Undecodable bytes become surrogates, so that they are found with their line number.
        with open(self.path, encoding=codec, errors="surrogateescape") as file:
            try:
                for line, text in self._split(file):
                    try:
                        yield self._record(line, text)
                    except RecordError as error:
                        yield error
            except UnicodeError as error:
                raise ConvertError(f"{self.path}: {self._not_text()} ({error})") from error

    def _split(self, file: TextIO) -> Iterator[tuple[int, str]]:
        limit = MAX_RECORD_CHARACTERS + 1
        if self.format == "text" and self.sample_by == "file":
            yield 1, file.read(limit)
            return
        for line, text in enumerate(iter(lambda: file.readline(limit), ""), 1):
            too_long = len(text) == limit and not text.endswith("\n")
            if too_long or not text.isspace():
                yield line, text.removesuffix("\n")
            while too_long and (rest := file.readline(1 << 20)):
                too_long = not rest.endswith("\n")

    def _record(self, line: int, text: str) -> Record:
        if len(text) > MAX_RECORD_CHARACTERS:
            raise bad_record(self.path, line, _TOO_LONG)
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            line += text.count("\n", 0, error.start)
            raise bad_record(self.path, line, self._not_text()) from None
        # UTF-16 with no byte-order mark often decodes as UTF-8 too, to every other character NUL.
        if "\0" in text and 3 * text.count("\0") > len(text):
            raise bad_record(self.path, line, f"full of NUL characters, so {self._not_text()}")
        try:
            values = parse_line(data) if self.format == "jsonl" else {"text": text}
        except ValueError as error:
            raise bad_record(self.path, line, str(error)) from None
        return Record(self.path, line, len(text) + 1, values)

    def _not_text(self) -> str:
        return (
            f"this is not {self.encoding} text. Name the file's encoding with --encoding, such "
            "as utf-16 or cp1252, or unpack it if it is compressed."
        )


def find_input(path: str, *, format: str | None, sample_by: str, encoding: str) -> Input:
    """Check one input before anything is written."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise ConvertError(f"--encoding {encoding!r} is not a text encoding.") from None
    try:
        found = os.stat(path)
    except OSError as error:
        raise ConvertError(f"{path}: {error.strerror}. An input is a local file.") from error
    if stat.S_ISDIR(found.st_mode):
        example = os.path.join(path, "*.jsonl")
        raise ConvertError(f"{path} is a folder. Name the files in it, as in {example}.")
    format = format or _FORMATS.get(os.path.splitext(path)[1].lower())
    if format is None:
        raise ConvertError(
            f"{path}: the name ends in none of {', '.join(_FORMATS)}. If it holds uncompressed "
            "JSON Lines or text, pass --format jsonl or --format text."
        )
    return Input(path, found.st_size, format, sample_by, encoding)
