"""Looking at datasets and mending them."""

from .benching import bench
from .cli import register
from .exporting import export
from .looking import head, show
from .overview import info, merge
from .planning import plan
from .reindexing import reindex
from .verifying import verify

__all__ = [
    "bench",
    "export",
    "head",
    "info",
    "merge",
    "plan",
    "register",
    "reindex",
    "show",
    "verify",
]
