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


class ShuffleAttribute:
    def __get__(self, dataset: Any, owner: type | None = None) -> Any:
        if dataset is None:
            return self
        flag = ShuffleFlag(dataset._shuffles)
        flag.method = dataset._shuffled
        return flag

    def __set__(self, dataset: Any, value: bool) -> None:
        dataset._shuffles = bool(value)
