"""Finding a checkpoint's streams among a dataset's, and saying what has changed."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial

from streaming.dataset.checkpoint import Checkpoint, fingerprint
from streaming.dataset.planner import Planner
from streaming.order.recipe import Recipe

_AFRESH = "Resume with the same data, or start afresh without this checkpoint."
_CHANGES_SHOWN = 10

Matches = list[int | None]
"""For each stream of the checkpoint, its number now, or None if it is gone."""


def match_streams(
    saved: Checkpoint, recipe: Recipe, planner: Planner, names: Sequence[str], allow_changes: bool
) -> tuple[Matches, bool]:
    """The matches, and whether the mix has changed. Raises ValueError if it may not."""
    if saved.view != planner.view.key:
        raise ValueError(
            "This checkpoint is of another view: select, exclude, take, skip, filter or a split "
            f"differs. {_AFRESH}"
        )
    matches, alike = _match(saved, planner, names)
    changes = _changes(saved, recipe, matches, planner, names)
    if changes and alike:
        raise ValueError(
            f"The mix has changed ({changes[0]}), and {_label(planner, names, alike[0])} looks "
            "like another stream. Tell them apart with Stream(name=): resume the old mix with "
            "names, and take a checkpoint."
        )
    if changes and not allow_changes:
        other_data = "of other data" if None in matches else "of another mix"
        raise ValueError(
            f"This checkpoint is {other_data}: {'; '.join(changes[:_CHANGES_SHOWN])}. To go on "
            "with the new mix, call load_state_dict(state, allow_changes=True)."
        )
    return matches, bool(changes)


def _match(saved: Checkpoint, planner: Planner, names: Sequence[str]) -> tuple[Matches, list[int]]:
    """By name, else by the index. Also the streams that only their place tells apart."""
    print_of = cache(partial(fingerprint, planner))
    shards_now = planner.catalog.shards_per_stream.tolist()

    def holds(stream: int, old: int) -> bool:
        shards, expected = saved.stream_shards[old], saved.stream_fingerprints[old]
        return shards <= shards_now[stream] and print_of(stream, shards) == expected

    named = {name: stream for stream, name in enumerate(names) if name}
    matches: Matches = [named.get(name) for name in saved.stream_names]
    for old, stream in enumerate(matches):
        if stream is not None and not holds(stream, old):
            raise ValueError(
                f"This checkpoint is of other data: {_label(planner, names, stream)} does not "
                f"begin with the {saved.stream_shards[old]} shards that it was taken on. {_AFRESH}"
            )
    free, alike = set(range(len(names))) - set(matches), []
    unnamed = [old for old, stream in enumerate(matches) if stream is None]
    copies = Counter(saved.stream_fingerprints[old] for old in unnamed)
    in_place = len(matches) == len(names) and all(o in free and holds(o, o) for o in unnamed)
    for old in unnamed:
        pool = [old] if in_place else sorted(free, key=lambda stream: stream != old)
        found = [n for n in pool if not (names[n] and saved.stream_names[old]) and holds(n, old)]
        exact = [n for n in found if shards_now[n] == saved.stream_shards[old]]
        if found := exact or found:
            matches[old] = found[0]
            free.remove(found[0])
            alike += found[:1] * (len(found) > 1 or copies[saved.stream_fingerprints[old]] > 1)
    return matches, alike


def _changes(
    saved: Checkpoint, recipe: Recipe, matches: Matches, planner: Planner, names: Sequence[str]
) -> list[str]:
    changes, now = [], planner.recipe
    for old, stream in enumerate(matches):
        if stream is None:
            changes.append(f"its stream {saved.stream_names[old] or old!r} is gone")
        elif (before := recipe.weights[old]) != (after := now.weights[stream]):
            changes.append(f"{_label(planner, names, stream)} went from {before} to {after}")
    added = sorted(set(range(len(names))) - set(matches))
    changes += [f"{_label(planner, names, stream)} is new" for stream in added]
    if not changes and matches != list(range(len(names))):
        changes.append("the streams are in another order")
    if not (recipe.is_pool and now.is_pool):
        for name in ("epoch_size", "sampling_method", "sampling_granularity", "batching_method"):
            if (was := getattr(recipe, name)) != (value := getattr(now, name)):
                changes.append(f"{name} went from {was!r} to {value!r}")
    return changes


def _label(planner: Planner, names: Sequence[str], stream: int) -> str:
    url = planner.catalog.mirrors[stream].source.store.url
    return f"stream {names[stream] or stream!r} ({url})"
