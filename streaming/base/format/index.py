"""The name of a dataset's index."""

from streaming.format.index import INDEX_NAME

__all__ = ["get_index_basename"]


def get_index_basename() -> str:
    return INDEX_NAME
