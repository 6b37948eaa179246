"""From what the user typed to pieces."""

import io
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from streaming.storage import LocalStore, Store, is_url, open_store, redact

from ..records import ConvertError, printable
from . import huggingface, listing
from .arrow import table_pieces
from .delimited import delimited_pieces
from .files import InputFile, Pipe
from .formats import data_among, format_of
from .json_array import JsonPiece, is_json_lines
from .legacy import legacy_pieces
from .listing import Report
from .media import media_pieces
from .options import FORMATS, ReadOptions
from .piece import Piece
from .shards import shard_pieces
from .webdataset import TarPiece

_log = logging.getLogger("streaming_writer")
_Found = Piece | tuple[InputFile, str]
"""A file with its format, or a piece of a dataset."""


def find_pieces(
    inputs: list[str], options: ReadOptions, piece_bytes: int, report: Report = _log.warning
) -> list[Piece]:
    """Pieces of about `piece_bytes`. `report` is told of files left out and other surprises."""
    _check(options)

    def tell(line: str) -> None:
        report(printable(line))

    pieces: list[Piece] = []
    try:
        found = [item for typed in inputs for item in _find(os.fspath(typed), options, tell)]
        _report_repeats(found, tell)
        formats = {item[1] for item in found if isinstance(item, tuple)}
        if (options.split or options.config) and formats.isdisjoint(("saved", "hf")):
            raise ConvertError(
                "--split and --config are for Hugging Face datasets, and no input is one. Name the "
                "split's own folder or files, or pass --format hf."
            )
        for format, run in groupby(found, lambda item: isinstance(item, tuple) and item[1]):
            items = list(run)
            pieces += [item for item in items if isinstance(item, Piece)]
            if files := [item[0] for item in items if isinstance(item, tuple)]:
                pieces += _pieces(files, str(format), options, piece_bytes, tell)
    except ConvertError:
        raise
    except (OSError, ValueError) as error:
        raise ConvertError(str(error)) from error
    return pieces


def _check(options: ReadOptions) -> None:
    if options.format not in (None, *FORMATS):
        raise ConvertError(f"--format {options.format!r} is none of {', '.join(FORMATS)}.")
    try:
        io.TextIOWrapper(io.BytesIO(), options.encoding)
    except LookupError:
        raise ConvertError(f"--encoding {options.encoding!r} is not a text encoding.") from None


def _find(location: str, options: ReadOptions, report: Report) -> Iterator[_Found]:
    location = os.path.expanduser(location)
    if not listing.is_pattern(location):
        if file := listing.one_file(location, options):
            format = format_of(file, options.format)
            if isinstance(file, Pipe) and format not in ("jsonl", "text"):
                raise ConvertError(
                    f"{location} is a pipe, which works only with --format jsonl or text. Save "
                    "its data to a file first."
                )
            yield file, format
        else:
            yield from _folder(location, options, report)
        return
    if is_url(location):
        files, folders = listing.remote_matches(location, options, report), list[str]()
    else:
        files, folders = listing.local_matches(location)
    if not files and not folders:
        raise ConvertError(f"{redact(location)} matches no file. Check the pattern.")
    # Folders of files are judged together, and a folder that is a dataset by itself.
    parts: list[tuple[str, list[_Found]]] = []
    for folder in folders:
        store = open_store(folder)
        if (dataset := _dataset(store, folder, options)) is None:
            files += listing.files_below(store, folder, report)
        else:
            parts.append((folder, dataset))
    if files or not parts:
        data = data_among(files, redact(location), options.format, report, optional=bool(parts))
        parts += [(item[0].name, [item]) for item in data]
    for _, found in sorted(parts, key=lambda part: listing.natural(part[0])):
        yield from found


def _dataset(store: Store, location: str, options: ReadOptions) -> list[_Found] | None:
    if (saved := huggingface.saved_files(store, options)) is not None:
        return [(file, "saved") for file in saved]
    if options.format == "hf":
        return [(file, "hf") for file in huggingface.loaded_files(location, options)]
    if (shards := shard_pieces(store, options)) is None:
        shards = legacy_pieces(store, options)
    return None if shards is None else list(shards)


def _folder(location: str, options: ReadOptions, report: Report) -> Iterator[_Found]:
    store = open_store(location, options=options.storage_options)
    if (dataset := _dataset(store, location, options)) is not None:
        yield from dataset
    elif isinstance(store, LocalStore) and not store.root.is_dir():
        hub_like = re.fullmatch(r"\w[\w.-]*/[\w-]+", location)
        hint = " For a dataset on the Hugging Face hub, pass --format hf." if hub_like else ""
        raise ConvertError(f"{location}: No such file or directory. Check the path.{hint}")
    elif options.format == "mds":
        raise ConvertError(f"{redact(location)} has no index.json. `mds reindex` rebuilds one.")
    elif files := listing.files_below(store, location, report):
        yield from data_among(files, redact(location), options.format, report)
    else:
        raise ConvertError(f"{redact(location)} is neither a file nor a folder with files in it.")


def _report_repeats(found: list[_Found], report: Report) -> None:
    sources = [item[0] if isinstance(item, tuple) else item for item in found]
    counts = Counter(source.identity for source in sources)
    if repeated := [source.name for source in sources if counts[source.identity] > 1]:
        report(f"Named more than once, and so converted more than once: {repeated[0]}")


def _pieces(
    files: list[InputFile], format: str, options: ReadOptions, size: int, report: Report
) -> list[Piece]:
    from ..inputs import text_pieces

    if format in ("csv", "tsv"):
        return delimited_pieces(files, format, options, report)
    if format in ("parquet", "arrow", "saved", "hf"):
        return table_pieces(files, format, options, size)
    if format in ("image", "audio", "video"):
        return media_pieces(files, format, options, size)
    if format == "webdataset":
        return [TarPiece(file, options) for file in files]
    if format == "mds":
        raise ConvertError(f"{files[0].name} is a file. Name the dataset's folder.")
    pieces: list[Piece] = []
    for file in files:
        if format == "json" and not is_json_lines(file, options):
            pieces.append(JsonPiece(file, options, alone=len(files) == 1))
        else:
            pieces += text_pieces(file, "text" if format == "text" else "jsonl", options, size)
    return pieces
