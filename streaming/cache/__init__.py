"""The node's copy of the shards: fetching, sharing, evicting and reading them."""
