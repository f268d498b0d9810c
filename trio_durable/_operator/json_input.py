"""# MOVED to `typed`."""

from .typed import read_json

__all__ = ["read_json"]
