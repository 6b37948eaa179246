"""Looking at datasets and mending them."""

from typing import Any

import typer


def _unfinished(*args: Any, **options: Any) -> Any:
    raise NotImplementedError


info = head = show = verify = merge = reindex = export = _unfinished


def register(app: typer.Typer) -> None:
    """Add the commands to `mds`."""
