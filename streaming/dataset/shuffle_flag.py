"""`dataset.shuffle` is a flag in mosaicml-streaming's API, and a method in ours. This is both."""

from collections.abc import Callable
from typing import Any


class ShuffleFlag(int):
    """Equal to True or False, and callable."""

    method: Callable[..., Any]

    def __call__(self, seed: int | None = None) -> Any:
        return self.method(seed)

    def __repr__(self) -> str:
        return repr(bool(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, (int(self),)


def shuffle_flag(dataset: Any) -> Any:
    flag = ShuffleFlag(dataset._given_settings.shuffle)
    flag.method = dataset._shuffled
    return flag
