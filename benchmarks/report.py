"""Measurements as Markdown."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

from benchmarks.contenders import CONTENDERS

BASELINE = "litdata"

# Multiples of the baseline's rate in the same run, by contender and worker count.
TARGETS = {
    ("ours", 0): {"tokens": 6, "text": 3, "blobs": 2},
    ("ours-torch", 0): {"tokens": 1.5, "text": 1.5, "blobs": 1.5},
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
    baselines = {(r.workload, r.workers): r for r in results if r.contender == BASELINE}
    rows = [
        f"| Workload | Workers | Loader | Samples/s | Range | x {BASELINE} | Target | Settings |",
        "|---|--:|---|--:|--:|--:|---|---|",
    ]
    for result in results:
        ratio = verdict = ""
        if baseline := baselines.get((result.workload, result.workers)):
            multiple = median(result.rates) / median(baseline.rates)
            ratio = f"{multiple:.2f}"
            if target := TARGETS.get((result.contender, result.workers), {}).get(result.workload):
                verdict = f"{target:g}: {'met' if multiple >= target else 'MISSED'}"
        cells = [
            result.workload,
            str(result.workers),
            CONTENDERS[result.contender].label,
            f"{median(result.rates):,.0f}",
            f"{min(result.rates):,.0f} to {max(result.rates):,.0f}",
            ratio,
            verdict,
            ", ".join(f"{name}={value}" for name, value in result.settings.items()),
        ]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)
