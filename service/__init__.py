"""HTTP, the Redis store, the catalogue and the console."""
