"""The Redis client, its topologies and the embedded server."""
