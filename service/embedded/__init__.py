"""The embedded Redis. It is outside `storage`, so that a supervisor loads no model code."""
