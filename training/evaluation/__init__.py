"""Held-out events replayed to the ranker and to the baselines, and what follows from the scores."""
