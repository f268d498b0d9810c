"""Names from `mismatch`, for the modules that still import them from here."""

from ..mismatch import Mismatch, brief, describe

__all__ = ["Mismatch", "brief", "describe"]
