"""The HTTP API: authentication, admission control, routes and schemas."""
