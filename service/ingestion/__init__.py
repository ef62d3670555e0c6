"""Event ingestion, aggregation and the activity log."""
