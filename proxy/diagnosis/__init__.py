"""Judges the fleet: its verdict, mistakes in its setup, the doctor, and its speeds and size."""
