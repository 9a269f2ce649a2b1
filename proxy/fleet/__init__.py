"""Who is in the fleet: membership, health and discovery, and commands to all engines."""
