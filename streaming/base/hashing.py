"""The hashes that an index may record."""

from streaming.format.hashes import HASHES, new_hash

__all__ = ["get_hash", "get_hashes", "is_hash"]


def get_hashes() -> set[str]:
    return set(HASHES)


def is_hash(algo: str) -> bool:
    return algo in HASHES


def get_hash(algo: str, data: bytes) -> str:
    digest = new_hash(algo)
    digest.update(data)
    return digest.hexdigest()
