"""Pure functions from user histories to aggregate counts."""
