"""What feeds membership, and what is asked of all engines at once."""
