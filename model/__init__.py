"""The network, the bundle on disk, and the ranker."""
