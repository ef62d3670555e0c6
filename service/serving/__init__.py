"""Recommendation serving: the model manager, shelves and pagination."""
