"""Inputs to a dataset."""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from streaming.writer import MDSWriter

from .inputs import Input, find_input
from .records import ConvertError, Record, RecordError, printable
from .schema import Schema

_Path = str | os.PathLike[str]

_HEAD_RECORDS = 10_000
_HEAD_CHARACTERS = 8 << 20
_PROGRESS_STEP = 1 << 20

_log = logging.getLogger("streaming_writer")


@dataclass(frozen=True)
class Summary:
    samples: int
    columns: dict[str, str]
    skipped: int
    """Bad records that on_error="skip" left out."""


def convert(
    inputs: _Path | Iterable[_Path],
    out: _Path,
    *,
    columns: Mapping[str, str] | None = None,
    compression: str | None = None,
    hashes: Sequence[str] = ("xxh3_64",),
    size_limit: int | str | None = 1 << 26,
    format: Literal["jsonl", "text"] | None = None,
    sample_by: Literal["line", "file"] = "line",
    encoding: str = "utf-8",
    on_error: Literal["raise", "skip"] = "raise",
    progress_bar: bool = False,
) -> Summary:
    """Write the records of JSON Lines or text files, in order, to a folder or an s3:// URL.

    Columns that `columns` does not name are inferred from the first 10,000 records or 8 million
    characters. A bad record, or a value that its column cannot hold, raises RecordError; with
    on_error="skip" it is logged as a warning and left out. Other faults of the input raise
    ConvertError, and faults of `out` what MDSWriter raises. An error leaves no dataset.
    """
    _check_choice("format", format, (None, "jsonl", "text"))
    _check_choice("sample_by", sample_by, ("line", "file"))
    _check_choice("on_error", on_error, ("raise", "skip"))
    if os.path.isfile(out):
        raise ConvertError(f"{out} is a file. The last argument is the folder or URL to write.")
    paths = [inputs] if isinstance(inputs, (str, os.PathLike)) else inputs
    files = [
        find_input(os.fspath(path), format=format, sample_by=sample_by, encoding=encoding)
        for path in paths
    ]
    samples = skipped = 0

    def reject(error: RecordError) -> None:
        nonlocal skipped
        if on_error == "raise":
            raise error
        skipped += 1
        _log.warning("skipped %s", printable(str(error)))

    with closing(_read(files, reject, progress_bar)) as records:
        head = _head(records)
        if not head:
            where = files[0].path if len(files) == 1 else f"the {len(files)} inputs"
            raise ConvertError(f"There is no usable record in {where}.")
        schema = Schema(head, columns or {})
        options = {"compression": compression, "hashes": hashes, "size_limit": size_limit}
        with _all_or_nothing(out, schema.columns, options) as writer:
            for record in chain(head, records):
                try:
                    sample = schema.sample(record)
                except RecordError as error:
                    reject(error)
                else:
                    writer.write(sample)
                    samples += 1
            schema.check_all_columns_were_seen()
            if not samples:
                raise ConvertError(f"All {skipped:,} records were skipped.")
    return Summary(samples, schema.columns, skipped)


@contextmanager
def _all_or_nothing(
    out: _Path, columns: dict[str, str], options: dict[str, Any]
) -> Iterator[MDSWriter]:
    """A writer that takes its shards back on failure, so that the mended command can run."""
    try:
        writer = MDSWriter(columns=columns, out=out, **options)
    except FileExistsError as error:
        # MDSWriter's own message offers exist_ok, which is no option here.
        raise FileExistsError(f"{out} is not empty. Choose another place, or empty it.") from error
    try:
        yield writer
        writer.finish()
    except BaseException:
        try:
            writer._discard()
        except OSError as error:
            _log.warning("%s", printable(f"Unfinished shards are left in {out}: {error}"))
        raise


def _check_choice(option: str, value: str | None, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ConvertError(f"{option} is {value!r}, and must be one of {choices}.")


def _read(
    files: list[Input], reject: Callable[[RecordError], None], progress_bar: bool
) -> Generator[Record, None, None]:
    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns(),
        DownloadColumn(),
        TransferSpeedColumn(),
        console=console,
        transient=True,
        disable=not (progress_bar and console.is_terminal),
    ) as progress:
        task = progress.add_task("Converting", total=sum(file.size for file in files) or None)
        finished = 0
        for file in files:
            # Characters stand in for bytes until the file's end puts the bar right.
            unreported = 0
            for record in file.records():
                if isinstance(record, RecordError):
                    reject(record)
                    continue
                yield record
                unreported += record.size
                if unreported >= _PROGRESS_STEP:
                    progress.advance(task, unreported)
                    unreported = 0
            finished += file.size
            progress.update(task, completed=finished)


def _head(records: Iterator[Record]) -> list[Record]:
    head, size = [], 0
    for record in records:
        head.append(record)
        size += record.size
        if len(head) == _HEAD_RECORDS or size >= _HEAD_CHARACTERS:
            break
    return head
