"""Refusing wrappers that would split a rank's share once more, and so lose most of the data."""


def refuse_second_split(ranks: int) -> None:
    """Called directly from `StreamingDataset.__iter__`, with the ranks that it deals to."""
