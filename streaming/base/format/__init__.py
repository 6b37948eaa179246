"""Writers, and readers of single shards."""

from streaming._left_out import CSVWriter, JSONWriter, TSVWriter, XSVWriter
from streaming.base.format.index import get_index_basename
from streaming.base.format.mds import MDSReader, MDSWriter
from streaming.format.index import FileInfo
from streaming.format.reader import Reader

__all__ = [
    "CSVWriter",
    "FileInfo",
    "JSONWriter",
    "MDSReader",
    "MDSWriter",
    "Reader",
    "TSVWriter",
    "XSVWriter",
    "get_index_basename",
    "reader_from_json",
]

reader_from_json = MDSReader.from_json
