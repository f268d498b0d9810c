"""# MOVED to `index`."""

from .index import find_listed

__all__ = ["find_listed"]
