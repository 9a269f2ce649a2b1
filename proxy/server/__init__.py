"""Processes: the listener, workers, shutdown, and the embedded Redis."""
