"""What a tenant may ask for, and what keeps its requests apart from those of others."""
