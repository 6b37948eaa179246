"""Left out: mosaicml-streaming's ready-made text datasets."""

from streaming._left_out import no_ready_made_datasets

raise no_ready_made_datasets(__name__, "tokenize")
