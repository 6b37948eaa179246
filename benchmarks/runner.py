"""One contender's process: finds its best settings, then times epochs when asked."""

import json
import math
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from benchmarks.contenders import CONTENDERS, Settings
from benchmarks.workloads import WORKLOADS, Workload, as_bytes


class WrongSamplesError(Exception):
    pass


def check_ids(ids: list[int], workload: Workload) -> None:
    stored = list(range(workload.count))
    if sorted(ids) != stored:
        raise WrongSamplesError(
            f"An epoch gave {len(ids)} samples, {len(set(ids))} of them distinct, in place of "
            f"each of {workload.count} once."
        )
    if ids == stored:
        raise WrongSamplesError("An epoch was not shuffled.")


def check_contents(loader: Iterable[Any], workload: Workload) -> None:
    ids = []
    for batch in loader:
        for i, payload in zip(workload.ids(batch), workload.payloads(batch), strict=True):
            if as_bytes(payload) != as_bytes(workload.make_payload(i)):
                raise WrongSamplesError(f"Sample {i} differs from what was written.")
            ids.append(i)
    check_ids(ids, workload)


def time_epoch(loader: Iterable[Any], workload: Workload, give_up: float = math.inf) -> float:
    """Seconds for one whole epoch, its start included; infinity once past `give_up`."""
    ids: list[int] = []
    start = time.perf_counter()
    for batch in loader:
        ids += workload.ids(batch)
        if time.perf_counter() - start > give_up:
            return math.inf
    seconds = time.perf_counter() - start
    check_ids(ids, workload)
    return seconds


class Runner:
    def __init__(self, name: str) -> None:
        self._contender = CONTENDERS[name]
        self._module = import_module(f"benchmarks.contenders.{self._contender.module}")

    def version(self) -> str:
        return metadata.version(self._contender.distribution)

    def prepare(
        self, workload: str, count: int, folder: str, batch_size: int, workers: int, tune: bool
    ) -> Settings:
        """Write the data, keep the fastest candidate, and compare every byte that it gives."""
        self._workload = replace(WORKLOADS[workload], count=count)

        def open_loader(settings: Settings) -> Any:
            layout = "-".join(["data", *map(str, settings.write.values())])
            data = Path(folder, layout)
            if not data.exists():
                data.mkdir(parents=True)
                self._module.write(str(data), self._workload, **settings.write)
                os.sync()  # Or the write-back would fall into somebody's timing.
            return self._module.loader(
                str(data), self._workload, batch_size, workers, **settings.read
            )

        candidates = self._module.candidates(self._workload)
        best, best_seconds = candidates[0], math.inf
        for settings in candidates if tune and len(candidates) > 1 else []:
            seconds = self._trial(open_loader(settings), give_up=1.5 * best_seconds + 1)
            if seconds < best_seconds:
                best, best_seconds = settings, seconds
        self._loader = open_loader(best)
        check_contents(self._loader, self._workload)
        return best

    def measure(self, min_seconds: float) -> float:
        """Samples a second, over whole epochs that last at least `min_seconds` together."""
        epochs = [time_epoch(self._loader, self._workload)]
        while sum(epochs) < min_seconds:
            epochs.append(time_epoch(self._loader, self._workload))
        return len(epochs) * self._workload.count / sum(epochs)

    def release(self) -> None:
        del self._loader

    def _trial(self, loader: Iterable[Any], give_up: float) -> float:
        """The best of up to five epochs: the first is cold, and a short one is noisy."""
        epochs: list[float] = []
        while len(epochs) < 5 and sum(epochs) < 3:
            epochs.append(time_epoch(loader, self._workload, give_up))
        return min(epochs)


def serve(name: str) -> None:
    """Answer one JSON line for each [method, arguments] line, until stdin ends."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not pass for a reply.
    runner = Runner(name)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(runner, method)(**arguments)), file=replies, flush=True)
