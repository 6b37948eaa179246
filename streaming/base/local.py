"""mosaicml-streaming's path to LocalDataset."""

from streaming.dataset.local import LocalDataset

__all__ = ["LocalDataset"]
