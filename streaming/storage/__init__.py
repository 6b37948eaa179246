"""Where datasets live: one small interface over folders, S3 and other stores."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from streaming.storage.local import LocalStore
from streaming.storage.redaction import redact
from streaming.storage.s3 import S3Store
from streaming.storage.store import (
    CannotListError,
    Download,
    FileStat,
    NotFoundError,
    Store,
    StoreError,
    TransientError,
)

__all__ = [
    "CannotListError",
    "Download",
    "FileStat",
    "LocalStore",
    "NotFoundError",
    "S3Store",
    "Store",
    "StoreError",
    "TransientError",
    "is_url",
    "join",
    "open_store",
    "redact",
]

# One slash is enough: pathlib turns s3://bucket into s3:/bucket, which must not become a folder.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def is_url(location: str | os.PathLike[str]) -> bool:
    """Whether `location` starts with a scheme, supported or not. file:// counts."""
    return _SCHEME.match(os.fspath(location)) is not None


def join(location: str | os.PathLike[str], subfolder: str | None) -> str:
    """A subfolder of a URL or path. An empty subfolder is the location itself."""
    base = os.fspath(location)
    subfolder = (subfolder or "").strip("/")
    if not subfolder:
        return base
    return os.path.join(base, quote(subfolder) if base[:6].lower() == "file:/" else subfolder)


def open_store(
    location: str | os.PathLike[str],
    *,
    timeout: float = 60.0,
    options: Mapping[str, Any] | None = None,
) -> Store:
    """The store at a path, a file:// URL or an s3:// URL. Makes no request.

    `timeout` is the longest silence, in seconds, that a request waits through. Raises ValueError
    for a malformed URL or another scheme.
    """
    text = os.fspath(location)
    match = _SCHEME.match(text)
    if match is None:
        if not text:
            raise ValueError("The location is empty. Give a folder or a URL; '.' is this folder.")
        return LocalStore(text)
    scheme, rest = match[1].lower(), text[match.end() :]
    if scheme == "file":
        host, _, path = rest[1:].partition("/") if rest.startswith("/") else ("", "", rest)
        if host not in ("", "localhost"):
            raise ValueError(f"{text} names a host. Write file:///absolute/path, or a plain path.")
        return LocalStore("/" + unquote(path))
    if scheme != "s3":
        # The rest of the URL may hold a password or a token.
        raise ValueError(f"{scheme}:// is not supported. Use a folder, file:// or s3://.")
    if not rest.startswith("/"):
        raise ValueError(
            "An S3 URL starts with s3://, with two slashes. Pass it as a str: pathlib drops one."
        )
    bucket, _, prefix = rest[1:].partition("/")
    return S3Store(bucket, prefix, timeout=timeout)
