"""# MOVED to `indexes`."""

from .indexes import check_tags

__all__ = ["check_tags"]
