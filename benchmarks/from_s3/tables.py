"""The rows of `benchmarks.cold`, as Markdown."""

from benchmarks.contenders import CONTENDERS
from benchmarks.from_s3.race import Entry

_OVER_PEERS, _OF_BARE, _FIRST_BATCH = 2, 0.8, 1.25
HEADS = {
    "epochs": ["Link", "Data", "Loader", "Seconds", "Slowest", "MB/s", "Settings"],
    "verdicts": [
        "Link",
        "Data",
        "x fastest peer",
        "Of a bare download",
        f"Target: {_OVER_PEERS}x or {_OF_BARE:.0%}",
    ],
    "first": [
        "Link",
        "Data",
        "First batch",
        "Shuffle",
        "Shards",
        "Seconds",
        "Bare download",
        "Ratio",
        f"Target: {_FIRST_BATCH}",
    ],
    "peers": ["Link", "Data", "Peer", "First batch, cold", "Resumed at 90%"],
}


def label(name: str) -> str:
    return CONTENDERS[name].label if name in CONTENDERS else "bare download"


def epoch_row(entry: Entry, size: int) -> list[str]:
    return [
        label(entry.name),
        f"{entry.best:.2f}",
        f"{max(entry.seconds):.2f}" if len(entry.seconds) > 1 else "one timing",
        f"{size / entry.best / 1e6:,.0f}",
        ", ".join(f"{name}={value}" for name, value in entry.settings.items()),
    ]


def verdict_row(ours: Entry, bare: Entry, *peers: Entry) -> list[str]:
    lead = min((peer.best for peer in peers), default=0) / ours.best
    share = bare.best / ours.best
    met = lead >= _OVER_PEERS or share >= _OF_BARE
    return [f"{lead:.2f}" if peers else "", f"{share:.0%}", _verdict(met)]


def first_batch_row(ours: Entry, bare: Entry, shards: int) -> list[str]:
    ratio = ours.best / bare.best
    figures = (f"{figure:.2f}" for figure in (ours.best, bare.best, ratio))
    return [str(shards), *figures, _verdict(ratio <= _FIRST_BATCH)]


def markdown(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *rows])


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"
