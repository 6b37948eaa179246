"""Comparing, between ranks, all that decides which samples each of them reads."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

from streaming.dataset.streaming_dataset import StreamingDataset

_LISTED, _VALUE_CHARACTERS = 8, 120
_NAMES = {
    "window_cache_limit": "cache_limit",
    "stream_shards": "the data (shards per stream)",
    "stream_fingerprints": "the data (fingerprints of the indexes)",
    "view": "the view (filter, select and the like)",
    "mixture": "the mixture's state",
}


def check_consistency(dataset: StreamingDataset | DataLoader[Any]) -> None:
    """Check that all ranks have the same data, settings and position, and split the data in full.

    A collective: call it on every rank of the default process group. Given the loader in place of
    the dataset, it also covers the loader's batch size, `drop_last` and position.

    Raises:
        ValueError: On every rank, naming what differs and on which ranks.
        RuntimeError: If there are several ranks but no process group.
    """
    if not (dist.is_available() and dist.is_initialized()):
        if (ranks := _dataset_of(dataset)._world().num_ranks) > 1:
            raise RuntimeError(f"To compare {ranks} ranks, call init_process_group() first.")
        return
    facts: dict[str, str] = {}
    part, cause = 0, None
    try:
        facts, part = _facts(dataset)
    except Exception as error:  # Raised here alone, it would leave the other ranks waiting.
        cause = error
    failure = f"{type(cause).__name__}: {cause}" if cause else ""
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()
    failures, digests, parts = zip(*_gather((failure, digest, part)), strict=True)
    if any(failures):
        lines = [f"{_ranks(ranks)}: {text}" for text, ranks in _holders(failures).items() if text]
        raise ValueError("\n  ".join(["The check could not run on", *lines])) from cause
    if len(set(digests)) > 1:
        raise ValueError("\n  ".join(["The ranks disagree on", *_differences(_gather(facts))]))
    _check_coverage(parts, int(facts["the number of data-parallel ranks"]))


def _dataset_of(given: Any) -> StreamingDataset:
    dataset = given.dataset if isinstance(given, DataLoader) else given
    if not isinstance(dataset, StreamingDataset):
        raise TypeError(f"Pass a StreamingDataset or its loader, not a {type(dataset).__name__}.")
    return dataset


def _facts(given: Any) -> tuple[dict[str, str], int]:
    """What must be equal on all ranks, and which part of each step this one reads."""
    dataset = _dataset_of(given)
    topology = dataset._topology()
    if given.batch_size and hasattr(given, "_where"):
        start, position = given._where()
    else:
        start = dataset._standing_start()
        position = start.position
    state = dataset._checkpoint(start, position)
    del state["initial_physical_nodes"]
    if not state["shuffle"] or state["shuffle_block_size"]:
        del state["window_cache_limit"]  # It does not shape this order.
    recipe = dataset._planner.recipe
    facts = {
        "the number of data-parallel ranks": topology.ranks,
        "the number of nodes": topology.nodes,
        "replication": dataset.replication or 1,
        "batch_size": given.batch_size or dataset.batch_size,
        "drop_last": bool(given.drop_last or dataset.drop_last),
        "pad": dataset.pad,
        **asdict(recipe),
        "weights": ", ".join(map(str, recipe.weights)),
        **{_NAMES.get(name, name): value for name, value in state.items()},
    }
    return {name: str(value) for name, value in facts.items()}, topology.rank


def _gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _differences(facts: list[dict[str, str]]) -> list[str]:
    lines = []
    for name in dict.fromkeys(name for own in facts for name in own):
        if len(holders := _holders([own.get(name, "unused") for own in facts])) > 1:
            # Of long values, the part at which they begin to differ.
            same = len(os.path.commonprefix(list(holders)))  # noqa: RUF071 (texts, not paths)
            first = same - 20 if same > _VALUE_CHARACTERS - 20 else 0
            sides = [f"{_excerpt(text, first)} on {_ranks(on)}" for text, on in holders.items()]
            lines.append(f"{name}: {_listed(sides, '; ')}")
    return lines


def _check_coverage(parts: tuple[int, ...], count: int) -> None:
    readers = Counter(parts)
    if missing := [part for part in range(count) if part not in readers]:
        problem = f"No process is data-parallel {_ranks(missing)} of {count}: its samples are lost."
    elif len(set(readers.values())) > 1:
        problem = "Some data-parallel ranks have more processes than others, and so more weight."
    else:
        return
    raise ValueError(
        f"{problem} The processes are data-parallel {_ranks(list(parts))}. Check `rank`, "
        "`world_size` and `world`."
    )


def _holders(values: Any) -> dict[str, list[int]]:
    holders = defaultdict(list)
    for rank, value in enumerate(values):
        holders[value].append(rank)
    return holders


def _excerpt(text: str, first: int) -> str:
    stop = first + _VALUE_CHARACTERS
    return "..." * (first > 0) + text[first:stop] + "..." * (len(text) > stop)


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_listed(ranks, ', ')}"


def _listed(items: list[Any], separator: str) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return separator.join(map(str, items[:_LISTED])) + more
