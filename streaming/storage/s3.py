"""A prefix in an S3 bucket, at AWS or any compatible store."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streaming.storage.s3_client import forget_clients, shared_client
from streaming.storage.s3_errors import ExpiredCredentialsError, explain
from streaming.storage.store import Download, FileStat, NotFoundError, Store, StoreError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_BAD_REQUEST, _RANGE_PAST_END = 400, 416


class S3Store(Store):
    """S3_ENDPOINT_URL is read once, here; all else follows boto3's own settings.

    An upload is one request, which S3 limits to 5 GiB.
    """

    def __init__(self, bucket: str, prefix: str = "", *, timeout: float = 60.0) -> None:
        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
            # Not echoed: s3://key:secret@bucket is a common way to get here.
            raise ValueError(
                "An S3 URL is s3://bucket/prefix, with only letters, digits, '.', '-' and '_' in "
                "the bucket. The endpoint goes in S3_ENDPOINT_URL, and keys in AWS_* variables."
            )
        if not timeout > 0:
            raise ValueError(f"The timeout must be a positive number of seconds, not {timeout}.")
        prefix = prefix.strip("/")
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._timeout = timeout
        self._endpoint = os.environ.get("S3_ENDPOINT_URL") or None
        endpoint = (
            self._endpoint
            or os.environ.get("AWS_ENDPOINT_URL_S3")
            or os.environ.get("AWS_ENDPOINT_URL")
        )
        self._server = re.sub(r"[^/]*@", "", endpoint).rstrip("/") if endpoint else "S3"
        self.url = f"s3://{bucket}/{prefix}".rstrip("/")
        self.identity = f"{self.url} at {self._server}" if endpoint else self.url

    def __repr__(self) -> str:
        return f"S3Store({self.identity!r})"

    def stat(self, name: str) -> FileStat:
        try:
            with self._explained(name):
                reply = self._client().head_object(Bucket=self._bucket, Key=self._prefix + name)
        except StoreError as error:
            if _status(error) != _BAD_REQUEST:
                raise
            # A reply to HEAD has no body, so only a GET tells an expired token from a bad region.
            with self.open(name) as download:
                return download.stat
        return FileStat(reply["ContentLength"], reply.get("ETag", ""))

    @contextmanager
    def open(self, name: str, start: int = 0, length: int | None = None) -> Iterator[Download]:
        reply = None if length == 0 else self._get(name, start, length)
        if reply is None:
            yield Download(self.stat(name), lambda count: b"")
            return

        with closing(reply["Body"]) as body:
            if "ContentRange" in reply:
                size = int(reply["ContentRange"].rpartition("/")[2])
            elif start or length is not None:
                raise StoreError(f"{self.url_of(name)}: {self._server} ignores byte ranges.")
            else:
                size = reply["ContentLength"] if "ContentLength" in reply else self.stat(name).size

            def read(count: int) -> bytes:
                # botocore holds the body to its Content-Length, and raises where it is cut.
                with self._explained(name):
                    data: bytes = body.read(count)
                return data

            yield Download(FileStat(size, reply.get("ETag", "")), read)

    def upload(self, name: str, source: Path | bytes) -> None:
        with (
            self._explained(name),
            source.open("rb") if isinstance(source, Path) else nullcontext(source) as body,
        ):
            self._client().put_object(Bucket=self._bucket, Key=self._prefix + name, Body=body)

    def files(self) -> Iterator[tuple[str, FileStat]]:
        with self._explained(""):
            pages = self._client().get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix):
                for entry in page.get("Contents", []):
                    if not entry["Key"].endswith("/"):  # Consoles make such markers for folders.
                        name = entry["Key"].removeprefix(self._prefix)
                        yield name, FileStat(entry["Size"], entry.get("ETag", ""))

    def delete(self, name: str) -> None:
        with suppress(NotFoundError), self._explained(name):
            self._client().delete_object(Bucket=self._bucket, Key=self._prefix + name)

    def _get(self, name: str, start: int, length: int | None) -> Any:
        """The reply to a GET, or None where the range starts past the end."""
        request: dict[str, Any] = {"Bucket": self._bucket, "Key": self._prefix + name}
        if start or length is not None:
            request["Range"] = f"bytes={start}-{'' if length is None else start + length - 1}"
        try:
            with self._explained(name):
                return self._client().get_object(**request)
        except StoreError as error:
            if _status(error) == _RANGE_PAST_END:
                return None
            raise

    def _client(self) -> "S3Client":
        try:
            return shared_client(self._endpoint, self._timeout)
        except ValueError as error:
            raise StoreError(
                f"{self.url}: boto3 rejects its settings ({error}). An endpoint, in "
                "S3_ENDPOINT_URL, looks like https://host:port."
            ) from error

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            explained = explain(error, self.url_of(name), self._server, self._timeout)
            if explained is None:
                raise
            if isinstance(explained, ExpiredCredentialsError):
                forget_clients()
            raise explained from error


def _status(error: StoreError) -> int | None:
    reply = getattr(error.__cause__, "response", None) or {}
    status: int | None = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status
