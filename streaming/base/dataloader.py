"""mosaicml-streaming's path to StreamingDataLoader."""

from streaming.loader.dataloader import StreamingDataLoader

__all__ = ["StreamingDataLoader"]
