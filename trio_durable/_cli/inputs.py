"""# MOVED to `common`."""

from .common import Seconds

__all__ = ["Seconds"]
