"""Which format a file has, and which of a folder's files are data."""

import re
from collections import defaultdict

from ..records import ConvertError
from .files import InputFile, extension
from .listing import Report

_EXTENSIONS = {
    "jsonl": ".jsonl .ndjson .jsonlines",
    "json": ".json",
    "csv": ".csv",
    "tsv": ".tsv .tab",
    "text": ".txt .text .md",
    "parquet": ".parquet .pq .parq",
    "arrow": ".arrow .arrows .feather .ipc",
    "webdataset": ".tar",
    "image": ".jpg .jpeg .jpe .jfif .png .webp .gif .bmp .tif .tiff .ppm .pgm .avif",
    "audio": ".wav .flac .mp3 .ogg .oga .opus .m4a .aac .aif .aiff .wma",
    "video": ".mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .wmv .flv .ogv",
}
_FORMAT_OF = {end: name for name, ends in _EXTENSIONS.items() for end in ends.split()}
_NOT_DATA = re.compile(
    r"(^|/)(\.[^/]|__MACOSX/|_temporary/|_delta_log/)"
    r"|(^|/)(_SUCCESS|_(common_)?metadata|(?i:readme|licen[cs]e)(\.md|\.txt)?)$"
)
_DATASET_FILE = re.compile(r"(^|/)(shard\.\d+\.\w+(\.\w+)*|index\.mds(\.gz)?|dataset_dict\.json)$")


def format_of(file: InputFile, chosen: str | None) -> str:
    """Of a file that the user named."""
    if format := chosen or _FORMAT_OF.get(extension(file.path)):
        return format
    raise ConvertError(
        f"{file.name}: its name does not tell its format. Pass --format with one of "
        f"{', '.join(_EXTENSIONS)}. Of compressed files, only .gz and .zst are read."
    )


def data_among(
    files: list[InputFile], where: str, chosen: str | None, report: Report, optional: bool = False
) -> list[tuple[InputFile, str]]:
    """Of files that a folder or a glob gave, those to read. The rest are reported."""
    paths = {file.path for file in files}
    by_format: dict[str | None, list[InputFile]] = defaultdict(list)
    for file in files:
        if _NOT_DATA.search(file.path):
            continue
        found = _DATASET_FILE.search(file.path)
        if found and (
            "shard" not in found[2] or f"{file.path[: found.start(2)]}index.json" in paths
        ):
            raise ConvertError(
                f"{where} holds a whole dataset, of which {file.name} is a part. Name the "
                "dataset's own folder, or the other files with a glob."
            )
        by_format[_FORMAT_OF.get(extension(file.path))].append(file)
    known = sorted(format for format in by_format if format)
    if chosen and chosen not in known and len(by_format) == 1:
        (data,) = by_format.values()
    elif chosen in known or (not chosen and len(known) == 1):
        chosen = chosen or known[0]
        data = by_format[chosen]
    elif optional and not known:
        data = []
    elif known:
        kinds = ", ".join(f"{format} ({by_format[format][0].name})" for format in known)
        raise ConvertError(f"{where} holds {kinds}. Choose with --format, or with a glob.")
    else:
        example = f", only such as {files[0].name}. Pass --format to name theirs" if files else ""
        raise ConvertError(f"{where} holds no file of a known format{example}.")
    taken = {id(file) for file in data}
    left: dict[str, list[str]] = defaultdict(list)
    for file in files:
        if id(file) not in taken:
            left[extension(file.path)].append(file.name)
    for names in left.values():
        more = f" and {len(names) - 3:,} more like them" if len(names) > 3 else ""
        report(f"Left out, as not {chosen or 'known'} data: {', '.join(names[:3])}{more}")
    return [(file, str(chosen)) for file in data]
