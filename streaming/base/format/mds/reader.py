"""mosaicml-streaming's path to MDSReader."""

from streaming.format.file_reader import MDSReader

__all__ = ["MDSReader"]
