"""Measurements as Markdown, and as a chart."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

from benchmarks.contenders import CONTENDERS

FASTEST_PEER = "the fastest peer"

# By contender, worker count and workload: multiples of another's rate in the same run.
TARGETS = {
    ("ours", 0, "tokens"): {"litdata": 6, "limit": 0.6},
    ("ours", 0, "text"): {"litdata": 3},
    ("ours", 0, "blobs"): {"litdata": 2, "limit": 0.5},
    ("ours", 2, "tokens"): {"litdata": 3},
    ("ours", 2, "text"): {"litdata": 3},
    ("ours", 2, "blobs"): {"litdata": 1.5},
    **{("ours", workers, "jpeg"): {FASTEST_PEER: 1, "limit": 0.9} for workers in (0, 2)},
    **{("ours-torch", 0, name): {"litdata": 1.5} for name in ("tokens", "text", "blobs")},
}


@dataclass
class Result:
    contender: str
    workload: str
    workers: int
    settings: dict[str, Any]
    rates: list[float] = field(default_factory=list)
    """Samples a second, one for each repeat."""


def table(results: list[Result]) -> str:
    rows = [
        "| Workload | Workers | Loader | Samples/s | Range | Ratios and targets | Settings |",
        "|---|--:|---|--:|--:|---|---|",
    ]
    for result in results:
        cells = [
            result.workload,
            str(result.workers),
            CONTENDERS[result.contender].label,
            f"{median(result.rates):,.0f}",
            f"{min(result.rates):,.0f} to {max(result.rates):,.0f}",
            "; ".join(_verdicts(result, results)),
            ", ".join(f"{name}={value}" for name, value in result.settings.items()),
        ]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def _verdicts(result: Result, results: list[Result]) -> list[str]:
    case = result.workers, result.workload
    rates = {r.contender: median(r.rates) for r in results if (r.workers, r.workload) == case}
    if peers := [rate for name, rate in rates.items() if CONTENDERS[name].is_peer]:
        rates[FASTEST_PEER] = max(peers)
    verdicts = []
    for other, target in TARGETS.get((result.contender, *case), {}).items():
        if other in rates:
            ratio = rates[result.contender] / rates[other]
            verdict = "met" if ratio >= target else "MISSED"
            verdicts.append(f"{ratio:.2f} x {other} ({target:g}: {verdict})")
    return verdicts


def chart(results: list[Result], path: str) -> None:
    """One panel for each workload and worker count."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(result.workload for result in results))
    workers = list(dict.fromkeys(result.workers for result in results))
    names = list(dict.fromkeys(result.contender for result in results))
    figure = Figure((2 + 2.2 * len(workloads), 0.5 + 2.2 * len(workers)), layout="constrained")
    panels = figure.subplots(len(workers), len(workloads), sharex="col", sharey=True, squeeze=False)
    for result in results:
        panel = panels[workers.index(result.workers), workloads.index(result.workload)]
        ours, rate = result.contender.startswith("ours"), median(result.rates)
        color = "tab:blue" if ours else "gray" if CONTENDERS[result.contender].is_peer else "0.85"
        bars = panel.barh(-names.index(result.contender), rate, color=color)
        panel.bar_label(bars, [f"{rate:,.0f}"], padding=2, fontsize=8)
        panel.set_title(f"{result.workload}, {result.workers} workers", fontsize=10)
        panel.set(xticks=[], xmargin=0.5)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].set_yticks(range(0, -len(names), -1), [CONTENDERS[name].label for name in names])
    figure.suptitle("Shuffled samples a second, from warm files")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
