"""Left out: mosaicml-streaming's ready-made vision datasets."""

from streaming._left_out import no_ready_made_datasets

raise no_ready_made_datasets(__name__, "transform the images")
