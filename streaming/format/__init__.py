"""Bytes to values and back: the index, the shard layout, encodings, compression and hashes."""

from streaming._conflict import check_installed_alone

# Here too: where mosaicml-streaming was installed last, it has replaced streaming/__init__.py.
check_installed_alone()
