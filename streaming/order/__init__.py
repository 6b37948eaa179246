"""Which sample comes at which position. Index arithmetic only: no files, no torch."""
