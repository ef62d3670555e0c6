"""Scorer training."""
