"""mosaicml-streaming's path to StreamingDataset."""

from streaming.dataset.streaming_dataset import StreamingDataset

__all__ = ["StreamingDataset"]
