"""The process supervisor and the HTTP protocol."""
