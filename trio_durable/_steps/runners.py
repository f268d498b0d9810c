"""MOVED into `StepHost`."""

from time import perf_counter  # MOVED

from .steps import _Tasks as Runners  # MOVED

__all__ = ["Runners", "perf_counter"]
