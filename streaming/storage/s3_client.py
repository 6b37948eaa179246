"""boto3 clients, shared within a process and never across a fork."""

import os
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_POOL_SIZE = 64

_lock = threading.RLock()
_clients: dict[object, "S3Client"] = {}
_inherited: list["S3Client"] = []


def shared_client(endpoint: str | None, timeout: float) -> "S3Client":
    """This process's client for these settings and the present AWS_* variables."""
    variables = frozenset(
        (name, os.environ.get(name)) for name in os.environ if name.startswith("AWS_")
    )
    settings = (endpoint, timeout, variables)
    with _lock:
        if settings not in _clients:
            _clients[settings] = _new_client(endpoint, timeout)
        return _clients[settings]


def forget_clients() -> None:
    """Make the next request look its credentials up again."""
    with _lock:
        _clients.clear()


def _new_client(endpoint: str | None, timeout: float) -> "S3Client":
    import boto3
    from botocore.config import Config

    config = Config(
        connect_timeout=timeout,
        read_timeout=timeout,
        retries={"total_max_attempts": 1, "mode": "standard"},
        max_pool_connections=_POOL_SIZE,
    )
    return boto3.Session().client("s3", endpoint_url=endpoint, config=config)


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    # Kept alive: a pool's finaliser takes a lock that one of the parent's threads may have held.
    _inherited.extend(_clients.values())
    _clients.clear()


# A fork waits for a client being made, or the child would inherit a half-imported boto3.
os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_start_afresh,
)
