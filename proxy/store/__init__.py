"""Redis: the connection, the scripts, the heartbeat, and the view that it keeps fresh."""
