"""mosaicml-streaming's path to Stream and streams_registry."""

from streaming.dataset.stream import Stream, streams_registry

__all__ = ["Stream", "streams_registry"]
