"""Batches as NumPy arrays, for loops that use no torch loader."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def collate(values: Any) -> Any:
    """Numbers, and arrays of one shape, become one array. Anything else stays a list."""
    if isinstance(values, np.ndarray):
        return values
    first, kinds = values[0], set(map(type, values))
    if isinstance(first, Mapping) and len(kinds) == 1:
        if all(value.keys() == first.keys() for value in values):
            return {name: collate([value[name] for value in values]) for name in first}
    elif kinds == {np.ndarray}:
        if len({(value.shape, value.dtype) for value in values}) == 1:
            return np.stack(values)
    elif kinds == {int}:
        if min(values) >= -(2**63) and max(values) < 2**63:
            return np.array(values, np.int64)
    elif len(kinds) == 1 and isinstance(first, bool | float | np.number | np.bool_):
        return np.array(values)
    return values
