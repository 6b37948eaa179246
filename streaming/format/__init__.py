"""Bytes to values and back: the index, the shard layout, encodings, compression and hashes."""
