"""The wire formats: bodies, routes, events, headers and errors."""
