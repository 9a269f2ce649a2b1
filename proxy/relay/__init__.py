"""One request's life, from its body to its last event."""
