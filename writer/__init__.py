"""The `mds` command, and the Python functions behind it."""
