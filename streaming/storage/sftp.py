"""fsspec's SFTP, with host keys checked, reads pipelined and a way to hang up."""

import os
from typing import Any

import paramiko
from fsspec.implementations.sftp import SFTPFileSystem


class CheckedSFTP(SFTPFileSystem):  # type: ignore[misc]
    def _connect(self) -> None:
        settings = dict(self.ssh_kwargs)
        self.client = paramiko.SSHClient()  # It rejects unknown hosts.
        self.client.load_system_host_keys()
        known_hosts = settings.pop("known_hosts", None)
        try:
            if known_hosts:
                self.client.load_host_keys(os.path.expanduser(known_hosts))
            self.client.connect(self.host, **settings)
            self.ftp = self.client.open_sftp()
        except BaseException as error:
            self.client.close()
            refused = paramiko.AuthenticationException | paramiko.BadHostKeyException
            words = ("known_hosts", "No authentication methods", "private key", "key file")
            if isinstance(error, refused | FileNotFoundError) or any(
                word in str(error) for word in words
            ):
                raise PermissionError(str(error)) from error
            raise

    def cat_file(self, path: str, start: int, end: int, **_: Any) -> bytes:
        with self.ftp.open(path, "rb") as file:
            return b"".join(file.readv([(start, end - start)]))

    def pipe_file(self, path: str, value: bytes, **_: Any) -> None:
        with self.ftp.open(path, "wb") as file:
            file.set_pipelined()
            file.write(memoryview(value))
        # paramiko can miss the failure of a pipelined write.
        if self.ftp.stat(path).st_size != len(value):
            raise ValueError("the server stored only part of the file; its disk may be full")

    def hang_up(self) -> None:
        self.client.close()
