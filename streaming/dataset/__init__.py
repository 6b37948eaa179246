"""StreamingDataset and LocalDataset: they join the order, the cache and the format."""
