"""The `mds` command."""

import sys
from enum import Enum
from typing import Annotated

import typer

from streaming import __version__

from . import commands
from .conversion import convert
from .records import printable
from .schema import parse_columns

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Format(Enum):
    jsonl = "jsonl"
    text = "text"


class SampleBy(Enum):
    line = "line"
    file = "file"


class OnError(Enum):
    stop = "raise"
    skip = "skip"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mds-streaming {__version__}")
        raise typer.Exit


@app.callback()
def _mds(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Make MDS datasets."""


@app.command("convert")
def _convert(
    inputs: Annotated[list[str], typer.Argument(help="Files, in order.")],
    out: Annotated[str, typer.Argument(help="An empty folder or s3:// prefix.")],
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=ENCODING,...", help="Encodings to use, not the inferred ones."),
    ] = None,
    compression: Annotated[
        str | None, typer.Option(help="zstd, gz, bz2, br or snappy; with a level, zstd:9.")
    ] = None,
    hashes: Annotated[
        str, typer.Option(help="Checksums for each shard, with commas between, or ''.")
    ] = "xxh3_64",
    size_limit: Annotated[str, typer.Option(help="A shard's size before compression.")] = "64mb",
    format: Annotated[
        Format | None, typer.Option(help="By default, each file's suffix decides.")
    ] = None,
    sample_by: Annotated[
        SampleBy, typer.Option(help="What makes one sample of a text file.")
    ] = SampleBy.line,
    encoding: Annotated[str, typer.Option(help="The inputs' text encoding.")] = "utf-8",
    on_error: Annotated[
        OnError, typer.Option(help="Stop at a bad record, or report it and go on.")
    ] = OnError.stop,
) -> None:
    """Convert JSON Lines or text files to a dataset.

    \b
    Examples:
      mds convert corpus/*.jsonl s3://bucket/corpus --compression zstd
      mds convert tokens.jsonl out --columns input_ids=ndarray:int32
      mds convert books/*.txt out --sample-by file
    """
    summary = convert(
        inputs,
        out,
        columns=parse_columns(",".join(columns)) if columns else None,
        compression=compression,
        hashes=hashes.replace(",", " ").split(),
        size_limit=size_limit,
        format=format.value if format else None,
        sample_by=sample_by.value,
        encoding=encoding,
        on_error=on_error.value,
        progress_bar=True,
    )
    print(printable(f"Wrote {_counted(summary.samples, 'sample')} to {out}"))
    for name, column_encoding in summary.columns.items():
        print(printable(f"  {name}: {column_encoding}"))
    if summary.skipped:
        print(f"Skipped {_counted(summary.skipped, 'bad record')}")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


commands.register(app)


def main() -> None:
    try:
        app(prog_name="mds")
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"mds: error: {printable(str(error))}")
