"""Building collated batches, in a worker or in the main process."""

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from streaming.dataset.planner import Pass
from streaming.dataset.streaming_dataset import StreamingDataset

Collate = Callable[[list[Any]], Any]


def collated_batches(dataset: StreamingDataset, plan: Pass, collate: Collate) -> Iterator[Any]:
    """This worker's batches, by the fastest way that gives what `collate` would."""
    if dataset._overrides("__iter__"):
        return _through_iter(dataset, plan, collate)
    if collate is not default_collate or dataset._overrides("__getitem__", "get_item"):
        return _by_sample(dataset, plan, collate)
    return _by_column(dataset, plan)


def _through_iter(dataset: StreamingDataset, plan: Pass, collate: Collate) -> Iterator[Any]:
    dataset._assigned_pass = plan
    samples = iter(dataset)
    while batch := list(islice(samples, plan.batch_size)):
        if len(batch) == plan.batch_size or not plan.drop_last:
            yield collate(batch)


def _by_sample(dataset: StreamingDataset, plan: Pass, collate: Collate) -> Iterator[Any]:
    with closing(dataset._sample_batches(plan)) as batches:
        for batch in batches:
            yield collate(batch)


def _by_column(dataset: StreamingDataset, plan: Pass) -> Iterator[Any]:
    with closing(dataset._raw_batches(plan)) as batches:
        for run, part in batches:
            columns = dataset._stacked(run, part)
            if columns is None:
                yield default_collate(dataset._listed(run, part, plan))
            else:
                yield {name: _collated(values) for name, values in columns.items()}
                del columns  # So that the next batch can reuse memory that is still in the cache.


def _collated(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return torch.from_numpy(values)
    return values if isinstance(values[0], str | bytes) else default_collate(values)
