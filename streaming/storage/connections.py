"""Clients and pools, shared within a process and never across a fork."""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.RLock()
_shared: dict[object, Any] = {}
_inherited: list[object] = []


def shared(key: object, make: Callable[[], T]) -> T:
    """This process's object for `key`. `make` holds up forks, so it should make no request."""
    with _lock:
        if key not in _shared:
            _shared[key] = make()
        found: T = _shared[key]
        return found


def forget(key: object) -> None:
    with _lock:
        _shared.pop(key, None)


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    # Kept alive: a pool's finaliser takes a lock that one of the parent's threads may have held.
    _inherited.extend(_shared.values())
    _shared.clear()


# A fork waits for a client being made, or the child would inherit a half-imported library.
os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_start_afresh,
)
