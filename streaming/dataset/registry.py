"""Stream classes by name, for configuration files."""

from collections.abc import Callable
from typing import Any

Factory = Callable[..., Any]


class Registry:
    def __init__(self) -> None:
        self._factories: dict[str, Factory] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._factories

    def register(self, name: str, *, func: Factory | None = None) -> Any:
        """Without `func`, gives a decorator."""
        if func is None:
            return lambda decorated: self.register(name, func=decorated)
        self._factories[name] = func
        return func

    def get(self, name: str) -> Factory:
        if name not in self._factories:
            raise ValueError(f"stream_name must be one of {list(self._factories)}, not {name!r}.")
        return self._factories[name]

    def get_all(self) -> dict[str, Factory]:
        return dict(self._factories)
