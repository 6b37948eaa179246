"""The samples that every contender reads. Imported by the peers' Python too."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

TOKENS_PER_SAMPLE = 2048
_POOL_BYTES = 1 << 24
JPEG_FOLDER = "jpegs"
"""In the contenders' working folder."""


@dataclass(frozen=True)
class Workload:
    name: str
    columns: dict[str, str]
    """MDS encodings. With no "id" column, the payload's first element is the sample's id."""
    payload: str
    """The column that holds the bulk of the bytes."""
    count: int
    make_payload: Callable[[int], Any]
    decode: Callable[[Any], Any] | None = None
    """What every contender does to a payload that it has read."""

    def expected(self, i: int) -> Any:
        return self.decode(self.make_payload(i)) if self.decode else self.make_payload(i)

    def decoded(self, sample: dict[str, Any]) -> dict[str, Any]:
        return {"id": sample["id"], self.payload: self.decode(sample[self.payload])}

    def samples(self) -> Iterator[dict[str, Any]]:
        for i in range(self.count):
            sample = {self.payload: self.make_payload(i)}
            yield {"id": i, **sample} if "id" in self.columns else sample

    def payloads(self, batch: Any) -> Any:
        return batch[self.payload] if isinstance(batch, dict) else batch

    def ids(self, batch: Any) -> list[int]:
        if isinstance(batch, dict) and "id" in batch:
            return batch["id"].tolist()
        return self.payloads(batch)[:, 0].tolist()


def as_bytes(payload: Any) -> bytes:
    if isinstance(payload, str):
        return payload.encode()
    return payload if isinstance(payload, bytes) else np.asarray(payload).tobytes()


@cache
def _pool(low: int, high: int) -> bytes:
    return np.random.default_rng(0).integers(low, high, _POOL_BYTES, dtype=np.uint8).tobytes()


def _cut(pool: bytes, i: int, mean: int, spread: int) -> bytes:
    start = i * 1_000_003 % (_POOL_BYTES - mean - spread)
    return pool[start : start + mean - spread + i * 7919 % (2 * spread + 1)]


def _tokens(i: int) -> Any:
    tokens = np.frombuffer(_cut(_pool(0, 256), i, 2 * TOKENS_PER_SAMPLE, 0), np.uint16)
    return np.concatenate([[i], tokens[1:]]).astype(np.int32)


def _text(i: int) -> str:
    return _cut(_pool(32, 127), i, 1000, 500).decode()


def _blob(i: int) -> bytes:
    return _cut(_pool(0, 256), i, 100_000, 20_000)


@cache
def _jpeg_files() -> list[Path]:
    return sorted(Path(JPEG_FOLDER).glob("*.[jJ][pP]*[gG]"))


def _jpeg(i: int) -> bytes:
    return _jpeg_files()[i % len(_jpeg_files())].read_bytes()


def _resized(jpeg: Any) -> Any:
    """From a file's bytes, or from the lazy image that MDS makes of them."""
    from PIL import Image

    image = Image.open(BytesIO(jpeg)) if isinstance(jpeg, bytes) else jpeg
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.array(image.resize((224, 224), Image.Resampling.BILINEAR))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tokens", {"tokens": "ndarray:int32"}, "tokens", 32_768, _tokens),
        Workload("text", {"id": "int", "text": "str"}, "text", 131_072, _text),
        Workload("blobs", {"id": "int", "blob": "bytes"}, "blob", 4096, _blob),
        Workload("jpeg", {"id": "int", "image": "jpeg"}, "image", 1024, _jpeg, _resized),
    )
}
