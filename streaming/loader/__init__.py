"""StreamingDataLoader, and how it builds and moves batches."""
