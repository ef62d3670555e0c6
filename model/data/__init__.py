"""Events, roles, histories and items."""
