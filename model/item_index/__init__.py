"""The catalogue's indexes: ids, attributes and text."""
