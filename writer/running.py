"""Running all the units of a job, on whichever engine."""

import logging
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from time import monotonic

from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from .batches import TooNarrowError
from .job import Job, Notify
from .journal import Receipt
from .ray_engine import on_ray
from .readers import Piece
from .reading import Section, sections
from .records import printable
from .workers import cores, in_processes

_log = logging.getLogger("streaming_writer")
_ADVICE_TO_SKIP = re.compile(r"(, or p|\. P)ass --on-error skip(?=\.$)")


def run_all(
    job: Job,
    units: Sequence[Sequence[Piece]],
    peeked: Iterator[Section] | None,
    engine: str,
    num_proc: int | None,
    progress_bar: bool,
) -> list[Receipt]:
    """`peeked` is the reading of an only unit, if that has begun."""
    sizes = [sum(piece.size for piece in unit) for unit in units]

    def work(unit: int, notify: Notify) -> Receipt:
        return job.run(unit, peeked or sections(units[unit]), notify)

    while True:
        receipts = job.journal.receipts()
        todo = [unit for unit in range(len(units)) if unit not in receipts]
        count = min(num_proc or cores(), len(todo))
        results: Generator[tuple[int, Receipt], None, None]
        try:
            with _reporter({unit: sizes[unit] for unit in todo}, progress_bar) as notify:
                if engine == "ray":
                    results = on_ray(job, {unit: units[unit] for unit in todo}, num_proc, notify)
                elif count > 1:
                    results = in_processes(work, todo, count, notify)
                else:
                    results = ((unit, work(unit, partial(notify, unit))) for unit in todo)
                with closing(results):
                    for unit, receipt in results:
                        receipts[unit] = receipt
                        notify(unit, sizes[unit])
            return [receipts[unit] for unit in range(len(units))]
        except TooNarrowError as error:
            # From the start, so that all shards have one type and any batch of samples stacks.
            name, encoding, message = error.args
            _log.warning("%s. Starting again.", printable(message))
            job.journal.plan.columns[name] = encoding
            job.journal.save_plan()
            peeked = None


@contextmanager
def _reporter(left: dict[int, int], show: bool) -> Iterator[Callable[[int, int | str], None]]:
    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns(),
        DownloadColumn(),
        TransferSpeedColumn(),
        console=console,
        transient=True,
        auto_refresh=False,  # A thread's locks would be copied by a fork.
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not (show and console.is_terminal),
    ) as progress:
        task = progress.add_task("Converting", total=sum(left.values()) or None)
        drawn = 0.0

        def notify(unit: int, event: int | str) -> None:
            nonlocal drawn
            if isinstance(event, str):
                _log.warning("skipped %s", printable(_ADVICE_TO_SKIP.sub("", event)))
                return
            # Records' sizes only stand in for the input's, which may be compressed.
            step = min(event, left[unit])
            left[unit] -= step
            progress.advance(task, step)
            if monotonic() - drawn > 0.2:
                drawn = monotonic()
                progress.refresh()

        yield notify
