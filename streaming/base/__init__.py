"""The names that mosaicml-streaming keeps under `streaming.base`."""
