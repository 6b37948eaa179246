"""mosaicml-streaming's path to MDSWriter."""

from streaming.writer import MDSWriter

__all__ = ["MDSWriter"]
