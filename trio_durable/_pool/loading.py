"""MOVED to serving.py, and to _processes/loading.py."""

from .._processes.loading import LoadError, load_converter  # MOVED
from .serving import load_functions  # MOVED

__all__ = ["LoadError", "load_converter", "load_functions"]
