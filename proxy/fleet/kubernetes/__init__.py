"""Finds engines among the pods of a namespace. Only api.py needs the extra's packages."""
