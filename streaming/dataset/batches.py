"""One worker's share of a pass, as undecoded batches."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from streaming.cache.downloader import Downloader
from streaming.cache.reader import BatchReader
from streaming.dataset.forecast import Forecast
from streaming.dataset.planner import Pass, Planner
from streaming.format.shard_layout import Span
from streaming.order.lookahead import Lookahead


class RawBatch(NamedTuple):
    shards: list[int]
    rows: list[int]
    buffers: list[Any]
    spans: list[Span]


def read_batches(
    downloader: Downloader,
    planner: Planner,
    plan: Pass,
    first_step: int,
    stride: int,
    predownload: int | None,
) -> Generator[RawBatch, None, None]:
    """The steps `first_step`, `first_step + stride` and so on, counted from the pass's start."""
    dealer, order, size = plan.dealer(), planner.order(plan.start), plan.batch_size
    lookahead = Lookahead(order, dealer, first_step, stride)
    forecast = Forecast(downloader, planner, plan, order, lookahead, stride, predownload)
    step, offset, until_update = first_step, 0, 0

    def update() -> None:
        nonlocal until_update
        forecast.update(offset, dealer.position_after(step))
        until_update = forecast.interval

    reader = BatchReader(downloader, forecast.next_uses, update)
    try:
        for chunk in lookahead:
            reader.keep_only(set(np.flatnonzero(np.bincount(chunk.shard)).tolist()))
            chunk_shards, chunk_rows = chunk.shard.tolist(), chunk.slot.tolist()
            for offset in range(0, len(chunk_shards), size):
                if until_update <= 0:
                    update()
                shards, rows = (
                    chunk_shards[offset : offset + size],
                    chunk_rows[offset : offset + size],
                )
                yield RawBatch(shards, rows, *reader.read(shards, rows))
                step += stride
                until_update -= size
    finally:
        reader.keep_only(())
        forecast.close()
