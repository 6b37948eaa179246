"""Repeating requests that failed in a way that may pass."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from streaming.storage.store import TransientError

T = TypeVar("T")

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 20.0

# Not the global generator: ranks seed that alike, and a retry must not move the user's stream.
_jitter = random.SystemRandom()


def with_retries(
    action: Callable[[], T],
    retries: int,
    *,
    on_retry: Callable[[Exception], None] | None = None,
    sleep: Callable[[float], object] = time.sleep,
) -> T:
    """Call `action`, and up to `retries` more times while it raises TransientError.

    `on_retry` hears of each failure that will be retried. The last failure is raised as a
    TransientError that counts the attempts; any other exception passes through at once.
    """
    attempts, pause = 0, _FIRST_PAUSE
    while True:
        attempts += 1
        try:
            return action()
        except TransientError as error:
            if attempts > retries:
                counted = "1 attempt" if attempts == 1 else f"{attempts} attempts"
                raise type(error)(f"{error} (gave up after {counted})") from error
            if on_retry is not None:
                on_retry(error)
        sleep(_jitter.uniform(pause / 2, pause))
        pause = min(2 * pause, _LONGEST_PAUSE)
