"""The files that a path, a folder, a glob or a URL names."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import unquote

from streaming.storage import (
    CannotListError,
    LocalStore,
    NotFoundError,
    Store,
    is_url,
    open_store,
    redact,
)
from streaming.storage.redaction import split_url
from streaming.storage.retry import with_retries

from ..records import ConvertError
from .files import RETRIES, InputFile, Pipe, file_in
from .options import ReadOptions

Report = Callable[[str], object]


def natural(name: str) -> tuple[list[list[str | int]], str]:
    """A sort key by which part-2 comes before part-10."""
    parts = (re.split(r"([0-9]+)", part) for part in name.split("/"))
    return [[int(run) if n % 2 else run for n, run in enumerate(runs)] for runs in parts], name


def is_pattern(location: str) -> bool:
    if is_url(location):
        return not location.lower().startswith("http") and glob.has_magic(split_url(location)[2])
    return glob.has_magic(location) and not os.path.lexists(location)


def one_file(location: str, options: ReadOptions) -> InputFile | None:
    """None if no file has this name."""
    if not is_url(location):
        if os.path.isdir(location) or not os.path.exists(location):
            return None
        folder, name = os.path.split(location)
        store: Store = LocalStore(folder or ".")
        kind = InputFile if os.path.isfile(location) else Pipe
        return kind(store, name, location, store.stat(name))
    start, login, place, query = split_url(location)
    folder, _, name = place.rpartition("/")
    if not name or not folder:
        return None
    # A web server may answer for a dataset's folder with a page.
    is_web = location.lower().startswith("http")
    if is_web and "." not in name and options.format in (None, "mds", "hf"):
        return None
    if is_web or location.lower().startswith("file:"):
        name = unquote(name)
    parent = start + (login and f"{login}@") + folder + (query and f"?{query}")
    try:
        return file_in(open_store(parent, options=options.storage_options), name)
    except NotFoundError:
        return None


def files_below(store: Store, location: str, report: Report) -> list[InputFile]:
    if isinstance(store, LocalStore):
        shown = store.url if is_url(location) else location
        files = [
            InputFile(store, path, os.path.join(shown, path), store.stat(path))
            for path in _walk(store.url, "", (), report)
        ]
    else:
        try:
            listed = with_retries(lambda: list(store.files()), RETRIES)
        except CannotListError:
            raise ConvertError(
                f"{redact(location)} is neither a file nor a dataset, and this kind of store "
                "cannot list a folder. Check the URL, or name each file."
            ) from None
        files = [InputFile(store, p, store.url_of(p), stat) for p, stat in listed if p[-1:] != "/"]
    return sorted(files, key=lambda file: natural(file.path))


def _walk(root: str, prefix: str, above: tuple[str, ...], report: Report) -> Iterator[str]:
    """Unlike a store's listing, follows links to folders and tells of what it cannot read."""
    folder = os.path.join(root, prefix)
    if (real := os.path.realpath(folder)) in above:
        report(f"Left out {folder}: a link to a folder that holds it.")
        return
    with os.scandir(folder) as entries:
        found = list(entries)
    for entry in found:
        if entry.is_file():
            yield prefix + entry.name
        elif entry.is_dir():
            yield from _walk(root, f"{prefix}{entry.name}/", (*above, real), report)
        else:
            report(f"Left out {entry.path}: a broken link, a pipe or a device.")


def remote_matches(pattern: str, options: ReadOptions, report: Report) -> list[InputFile]:
    """The files that match, and those in folders that do."""
    start, login, place, query = split_url(pattern)
    parts = place.rstrip("/").split("/")
    fixed = next(number for number, part in enumerate(parts) if glob.has_magic(part))
    root = start + (login and f"{login}@") + "/".join(parts[:fixed]) + (query and f"?{query}")
    files = files_below(open_store(root, options=options.storage_options), root, report)
    return [file for file in files if _matches(file.path.split("/"), parts[fixed:])]


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def local_matches(pattern: str) -> tuple[list[InputFile], list[str]]:
    """The files and the folders, without what lies in those folders and would be read twice."""
    root = pattern
    while glob.has_magic(root):
        root = os.path.dirname(root)
    store, files, folders = LocalStore(root or "."), list[InputFile](), list[str]()
    for path in sorted(set(glob.glob(pattern, recursive=True)), key=natural):
        if folders and path.startswith(os.path.join(folders[-1], "")):
            continue
        if os.path.isdir(path):
            folders.append(path)
        else:
            below = os.path.relpath(path, root or ".")
            files.append(InputFile(store, below, path, store.stat(below)))
    return files, folders
