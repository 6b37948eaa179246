"""Optional dependencies, imported when they are used."""

from importlib import import_module
from typing import Any


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, or raise an ImportError that names the extra that brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}, which did not import ({error}). Install the {extra!r} "
            f"extra: in a clone of mds-streaming, run pip install '.[{extra}]'"
        ) from error
