"""Adapters by which interrupted answers go on elsewhere. docs/continuation.md has the rules."""
