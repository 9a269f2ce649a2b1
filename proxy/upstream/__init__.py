"""HTTP out: the connections to the engines."""
