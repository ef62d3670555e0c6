"""Attribution, reports and experiments."""
