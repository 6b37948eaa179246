"""mosaicml-streaming's path to the MDS format's classes."""

from streaming.base.format.mds import encodings
from streaming.base.format.mds.reader import MDSReader
from streaming.base.format.mds.writer import MDSWriter

__all__ = ["MDSReader", "MDSWriter", "encodings"]
