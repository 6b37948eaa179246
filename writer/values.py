"""Parsed values, made ready for a column's encoding only where that keeps what they say."""

from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from .records import ConvertError

Fitter = Callable[[Any], Any]
"""Raises ValueError or ArithmeticError for a value that the encoding would change."""

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_FLOATS = ["float16", "float32", "float64"]


def fitter(encoding: str) -> Fitter:
    """Raises ConvertError for an encoding that parsed text cannot fill."""
    kind, _, details = encoding.partition(":")
    dtype, _, shape = details.partition(":")
    if kind == "ndarray" and dtype in _INTEGERS + _FLOATS:
        sizes = [size.strip() for size in shape.split(",")] if shape else []
        if all(size.isdecimal() for size in sizes):
            return partial(_array, np.dtype(dtype), tuple(map(int, sizes)))
    if encoding not in _FITTERS:
        raise ConvertError(
            f"--columns: {encoding!r} is not an encoding for JSON or text. Use one of "
            f"{', '.join(_FITTERS)}, ndarray:DTYPE or ndarray:DTYPE:SHAPE."
        )
    return _FITTERS[encoding]


def fits(encoding: str, value: Any) -> bool:
    try:
        fitter(encoding)(value)
    except (ValueError, ArithmeticError):
        return False
    return True


def _only(kind: type, value: Any) -> Any:
    if type(value) is not kind:  # Not isinstance: True is an int.
        raise ValueError
    return value


def _integer(low: int, high: int, value: Any) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ValueError
    return value


def _double(value: Any) -> float:
    if type(value) is float or (type(value) is int and float(value) == value):
        return float(value)
    raise ValueError


def _narrow_float(dtype: np.dtype[Any], value: Any) -> Any:
    return _array(dtype, (1,), [value])[0]


def _decimal(value: Any) -> Decimal:
    if type(value) not in (str, int):  # A parsed float has already lost digits.
        raise ValueError
    return Decimal(value)


def _array(dtype: np.dtype[Any], shape: tuple[int, ...], value: Any) -> Any:
    """A float rounds to the precision that was asked for. An integer must stay exact."""
    items = np.array(_only(list, value), dtype=object)
    flat = items.ravel().tolist()
    kinds = set(map(type, flat))
    allowed = {int, float} if dtype.kind == "f" else {int}
    if not flat or not kinds <= allowed or shape not in ((), items.shape):
        raise ValueError
    if dtype.kind != "f":
        if min(flat) < np.iinfo(dtype).min or max(flat) > np.iinfo(dtype).max:
            raise ValueError
        return items.astype(dtype)
    with np.errstate(over="raise"):
        array = items.astype(np.float64).astype(dtype)
    pairs = zip(flat, array.ravel().tolist(), strict=True)
    if int in kinds and any(type(old) is int and old != new for old, new in pairs):
        raise ValueError
    return array


def _integer_fitter(dtype: str) -> Fitter:
    limits = np.iinfo(np.dtype(dtype))
    return partial(_integer, limits.min, limits.max)


_FITTERS: dict[str, Fitter] = {
    "str": partial(_only, str),
    "bytes": lambda value: _only(str, value).encode(),
    "json": lambda value: value,
    "int": _integer_fitter("int64"),
    **{dtype: _integer_fitter(dtype) for dtype in _INTEGERS},
    "float16": partial(_narrow_float, np.dtype("float16")),
    "float32": partial(_narrow_float, np.dtype("float32")),
    "float64": _double,
    "str_int": partial(_only, int),
    "str_float": _double,
    "str_decimal": _decimal,
}
