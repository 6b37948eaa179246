"""mosaicml-streaming's path to World."""

from streaming.world import World

__all__ = ["World"]
