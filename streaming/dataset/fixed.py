"""Attributes that report an argument, which only the constructor acts on."""

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Fixed(Generic[T]):
    """Like a property, but a later assignment warns: subclasses often store their arguments."""

    def __init__(self, read: Callable[[Any], T] | None = None) -> None:
        self._read = read
        self.__doc__ = read.__doc__ if read else None

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, dataset: Any, owner: type | None = None) -> T:
        value: Any = self if dataset is None else self._value(dataset)
        return value  # type: ignore[no-any-return]

    def __set__(self, dataset: Any, value: T) -> None:
        if not hasattr(dataset, "_passes"):  # Still being built.
            setattr(dataset, f"_given_{self._name}", value)
        elif value != self._value(dataset):
            warnings.warn(
                f"Assigning to `{self._name}` has no effect. Pass it to the constructor.",
                stacklevel=2,
            )

    def _value(self, dataset: Any) -> Any:
        return self._read(dataset) if self._read else getattr(dataset, f"_given_{self._name}")
