"""What is raised for bytes that are not what the format says."""


class FormatError(ValueError):
    """An index, a shard or a stored value is malformed."""
