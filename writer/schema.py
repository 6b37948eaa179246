"""Columns: inferred from the first records, and held to for all the rest."""

import re
import reprlib
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from .records import MAX_COLUMNS, ConvertError, Record, RecordError, bad_record
from .values import fits, fitter

# The narrowest first. What none of these holds is stored as json, which holds anything.
_INFERRED = ("str", "int", "str_int", "float64")


class Schema:
    def __init__(self, head: Sequence[Record], overrides: Mapping[str, str]) -> None:
        seen: dict[str, list[Any]] = defaultdict(list)
        for record in head:
            for name, value in record.values.items():
                seen[name].append(value)
            if len(seen) > MAX_COLUMNS:
                raise ConvertError(
                    f"{record.file}, line {record.line}: more than the limit of {MAX_COLUMNS} "
                    "columns. Nest the keys that vary under one key."
                )
        inferred = {
            name: _narrowest(values) if len(values) == len(head) else "json"
            for name, values in seen.items()
        }
        self.columns = {**inferred, **overrides}
        self._fitters = {name: fitter(encoding) for name, encoding in self.columns.items()}
        self._unseen = overrides.keys() - seen.keys()
        self._found = list(seen)

    def sample(self, record: Record) -> dict[str, Any]:
        """The record's values, ready to write. Raises RecordError where one would change."""
        values = record.values
        if not values.keys() <= self._fitters.keys():
            name = next(name for name in values if name not in self._fitters)
            problem = f"column {name!r} is in none of the first records. {_cure(name, 'json')}"
            raise bad_record(record.file, record.line, problem)
        if self._unseen:
            self._unseen -= values.keys()
        sample = {}
        for name, fit in self._fitters.items():
            try:
                sample[name] = fit(values.get(name))
            except (ValueError, ArithmeticError):
                raise self._misfit(record, name) from None
        return sample

    def check_all_columns_were_seen(self) -> None:
        if self._unseen:
            raise ConvertError(
                f"--columns names {min(self._unseen)!r}, which no record has. The first records "
                f"have {_listed(self._found)}."
            )

    def _misfit(self, record: Record, name: str) -> RecordError:
        encoding = self.columns[name]
        if name not in record.values:
            problem = f"column {name!r} is missing; the record has {_listed(list(record.values))}"
            wider = "json"
        else:
            value = record.values[name]
            shown = "null" if value is None else reprlib.repr(value)
            problem = f"column {name!r} is {encoding}, which cannot hold {shown}"
            numeric = encoding.startswith(("int", "uint", "float"))
            wider = _narrowest([0.5 if "float" in encoding else 0, value]) if numeric else "json"
        return bad_record(record.file, record.line, f"{problem}. {_cure(name, wider)}")


def parse_columns(text: str) -> dict[str, str]:
    """Read name=encoding,... where an encoding's shape may hold commas too."""
    columns: dict[str, str] = {}
    for pair in re.split(r",(?!\s*\d+\s*(?:,|$))", text.strip().removesuffix(",")):
        name, equals, encoding = (part.strip() for part in pair.rpartition("="))
        if not equals or name in columns:
            raise ConvertError(
                f"--columns: cannot use {pair!r}. Write name=encoding once for each column, "
                "with commas between, as in id=int,text=str."
            )
        columns[name] = encoding
    return columns


def _narrowest(values: list[Any]) -> str:
    return next((e for e in _INFERRED if all(fits(e, value) for value in values)), "json")


def _cure(name: str, encoding: str) -> str:
    return f"To keep it, pass --columns {shlex.quote(f'{name}={encoding}')}"


def _listed(names: list[str]) -> str:
    return ", ".join(map(reprlib.repr, names[:20])) + (", ..." if len(names) > 20 else "")
