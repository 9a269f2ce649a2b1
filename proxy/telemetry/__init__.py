"""What a replica tells its operator."""
