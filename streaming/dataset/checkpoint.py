"""A position as a small JSON-able dict, and back."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import msgspec

from streaming.cache.catalog import Catalog
from streaming.dataset.passes import Start
from streaming.order.settings import MAX_LANES, ORDER_VERSION, Algorithm, OrderSettings

T = TypeVar("T")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Positive = Annotated[int, msgspec.Meta(ge=1)]


class _Common(msgspec.Struct, kw_only=True):
    """The keys that mosaicml-streaming has too."""

    epoch: Annotated[int, msgspec.Meta(ge=-1)]
    sample_in_epoch: _Count
    num_canonical_nodes: Annotated[int, msgspec.Meta(ge=1, le=MAX_LANES)] | None
    shuffle_seed: Annotated[int, msgspec.Meta(ge=0)]
    initial_physical_nodes: _Positive | None = None


class _Checkpoint(_Common, kw_only=True):
    order_version: int
    shuffle: bool
    shuffle_algo: Algorithm
    shuffle_block_size: _Positive | None
    window_cache_limit: _Positive | None
    # Flat lists: torch.distributed.checkpoint would take nested dicts apart.
    stream_shards: list[_Count]
    stream_fingerprints: list[str]


def to_dict(start: Start, catalog: Catalog) -> dict[str, Any]:
    settings = start.settings
    shards = list(start.shards or catalog.shards_per_stream.tolist())
    checkpoint = _Checkpoint(
        epoch=start.epoch,
        sample_in_epoch=start.position,
        num_canonical_nodes=settings.lanes,
        shuffle_seed=settings.seed,
        initial_physical_nodes=start.initial_nodes,
        order_version=ORDER_VERSION,
        shuffle=settings.shuffle,
        shuffle_algo=settings.algorithm,
        shuffle_block_size=settings.block_size,
        window_cache_limit=settings.cache_limit,
        stream_shards=shards,
        stream_fingerprints=[
            mirror.index.fingerprint(count)
            for mirror, count in zip(catalog.mirrors, shards, strict=True)
        ],
    )
    return msgspec.structs.asdict(checkpoint)


def from_dict(state: Mapping[str, Any], own: OrderSettings, catalog: Catalog) -> Start:
    """Raises ValueError unless `state` is a checkpoint of this data."""
    common = _parse(state, _Common)
    settings = replace(own, seed=common.shuffle_seed, lanes=common.num_canonical_nodes or own.lanes)
    shards = None
    if "order_version" not in state:
        warnings.warn(
            "This checkpoint is from mosaicml-streaming, whose order differs. Its epoch and "
            "position are kept, but the rest of this epoch repeats some samples and misses others.",
            stacklevel=3,
        )
    elif state["order_version"] != ORDER_VERSION:
        raise ValueError(
            f"This checkpoint has order version {state['order_version']!r}, and this release knows "
            f"only {ORDER_VERSION}. Upgrade mds-streaming."
        )
    else:
        checkpoint = _parse(state, _Checkpoint)
        if checkpoint.shuffle != own.shuffle:
            raise ValueError(
                f"This checkpoint was taken with shuffle={checkpoint.shuffle}. Pass the same."
            )
        _check_same_data(checkpoint, catalog)
        shards = tuple(checkpoint.stream_shards) if checkpoint.sample_in_epoch else None
        settings = replace(
            settings,
            algorithm=checkpoint.shuffle_algo,
            block_size=checkpoint.shuffle_block_size,
            cache_limit=checkpoint.window_cache_limit,
        )
    nodes, epoch = common.initial_physical_nodes or 0, max(common.epoch, 0)
    return Start(settings, nodes, epoch, common.sample_in_epoch, shards, loaded=True)


def _parse(state: object, kind: type[T]) -> T:
    try:
        # Trainers may hand back NumPy numbers or tensors.
        return msgspec.convert(msgspec.to_builtins(state, enc_hook=_as_plain), kind)
    except (msgspec.ValidationError, TypeError) as error:
        raise ValueError(f"This is not what state_dict() returns: {error}.") from None


def _as_plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _check_same_data(checkpoint: _Checkpoint, catalog: Catalog) -> None:
    counts, fingerprints = checkpoint.stream_shards, checkpoint.stream_fingerprints
    cure = "Resume with the same data, or start afresh without this checkpoint."
    if not len(counts) == len(fingerprints) == len(catalog.mirrors):
        raise ValueError(
            f"This checkpoint is of {len(counts)} streams, not {len(catalog.mirrors)}. {cure}"
        )
    for mirror, count, fingerprint in zip(catalog.mirrors, counts, fingerprints, strict=True):
        if count > len(mirror.index) or mirror.index.fingerprint(count) != fingerprint:
            raise ValueError(
                f"This checkpoint is of other data: {mirror.source.store.url} does not begin with "
                f"the {count} shards that it was taken on. {cure}"
            )
