"""MOVED to steps.py."""

from .steps import AttemptView, StepHost  # MOVED
from .steps import Intercept as Around  # MOVED

__all__ = ["Around", "AttemptView", "StepHost"]
