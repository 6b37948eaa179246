"""One work unit: its records to shards, and a receipt that says so."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from streaming.writer.parts import PartWriter

from .batches import BatchEncoder, batched
from .journal import Journal, Receipt
from .reading import Section, good_records
from .records import ConvertError, Record, RecordError
from .tokenizing import Tokenizing

Notify = Callable[[int | str], None]
"""Hears of bytes done, and of each record that is skipped."""


@dataclass(frozen=True)
class Job:
    """What all units share. Running a unit again writes the same files, so it is safe to retry."""

    journal: Journal
    asked: frozenset[str]
    widenable: frozenset[str]
    keep: tuple[str, ...] | None
    tokenizing: Tokenizing | None
    text_column: str
    skipping: bool
    writer_options: dict[str, Any]

    def run(self, unit: int, source: Iterable[Section], notify: Notify) -> Receipt:
        plan = self.journal.plan
        receipt = Receipt(plan.columns)

        def reject(error: RecordError) -> None:
            if not self.skipping:
                raise error
            receipt.skipped += 1
            notify(str(error))

        def tokenized(tokenizing: Tokenizing, texts: Iterable[Record]) -> Iterator[Record]:
            receipt.leftover_tokens = yield from tokenizing.apply(texts, reject, plan.batch_rows)

        copied = dict(plan.columns)
        if self.tokenizing:
            copied.pop(self.text_column, None)
        records = good_records(source, self.keep, copied, reject)
        if self.tokenizing:
            records = tokenized(self.tokenizing, records)
        encoder = BatchEncoder(plan.columns, self.asked, self.widenable)
        names = self.journal.shard_names(unit)
        # A shard being stored is held twice, unless compressing has shrunk it.
        threads = 2 if self.writer_options["compression"] else 1
        out = _Writer(names=names, columns=plan.columns, max_workers=threads, **self.writer_options)
        with out:
            for batch in batched(records, plan.batch_rows):
                out.write_encoded(encoder.encode(batch, reject))
                notify(sum(record.size for record in batch))
        receipt.shards, receipt.seen = out.shards, sorted(encoder.seen)
        self.journal.save_receipt(unit, receipt)
        return receipt


class _Writer(PartWriter):
    def write_encoded(self, samples: list[bytes]) -> None:
        if self._pipeline.error:
            raise self._pipeline.error
        for sample in samples:
            length = len(sample)
            if self._shard.size + length + 4 > self._limit:
                if length > self._largest_sample:
                    raise ConvertError("A sample is over 4 GiB, which no shard holds. Split it.")
                if len(self._shard):
                    self._cut()
            self._shard.add([sample], length)
