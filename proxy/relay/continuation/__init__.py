"""Finishing an interrupted completion on other engines. docs/continuation.md has the rules."""
