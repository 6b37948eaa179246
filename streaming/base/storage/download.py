"""One file from any store."""

import os
import uuid
from pathlib import Path
from urllib.parse import unquote

from streaming._left_out import left_out
from streaming.storage import Store, is_url, open_store
from streaming.storage.redaction import split_url


class CloudDownloader:
    """One class for all stores: the URL of each file chooses."""

    @classmethod
    def get(cls, remote_dir: str | None = None) -> "CloudDownloader":
        """Raises ValueError if no store serves `remote_dir`."""
        if remote_dir:
            open_store(remote_dir)
        return cls()

    @classmethod
    def direct_download(cls, remote: str | None, local: str, timeout: float = 60.0) -> None:
        cls().download(remote, local, timeout)

    def download(self, remote: str | None, local: str, timeout: float = 60.0) -> None:
        """Copy the file, unless `local` exists. It appears whole or not at all.

        Makes one attempt. `timeout` is the longest silence, in seconds.
        """
        path = Path(local)
        if path.exists():
            return
        if not remote:
            raise ValueError(f"{local} does not exist, and there is no remote to fetch it from.")
        store, name = _locate(os.fspath(remote), timeout)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        with store.open(name) as body:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.writelines(iter(lambda: body.read(1 << 20), b""))
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def clean_up(self) -> None:
        """Nothing stays open between downloads."""


def _locate(remote: str, timeout: float) -> tuple[Store, str]:
    query = split_url(remote)[3] if is_url(remote) else ""
    suffix = f"?{query}" if query else ""
    folder, name = os.path.split(remote.removesuffix(suffix))
    if remote.lower().startswith(("file:/", "http:/", "https:/")):
        name = unquote(name)
    return open_store((folder or ".") + suffix, timeout=timeout), name


_CURE = "Use CloudDownloader.get(remote), which serves every supported store."
AlipanDownloader = left_out("AlipanDownloader", _CURE)
AzureDataLakeDownloader = left_out("AzureDataLakeDownloader", _CURE)
AzureDownloader = left_out("AzureDownloader", _CURE)
DBFSDownloader = left_out("DBFSDownloader", _CURE)
DatabricksUnityCatalogDownloader = left_out("DatabricksUnityCatalogDownloader", _CURE)
GCSDownloader = left_out("GCSDownloader", _CURE)
HFDownloader = left_out("HFDownloader", _CURE)
LocalDownloader = left_out("LocalDownloader", _CURE)
OCIDownloader = left_out("OCIDownloader", _CURE)
S3Downloader = left_out("S3Downloader", _CURE)
SFTPDownloader = left_out("SFTPDownloader", _CURE)
