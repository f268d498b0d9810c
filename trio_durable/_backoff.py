"""Waiting longer after each failure in a row."""


class Backoff:
    """Delays that double from ``first`` up to ``longest``, in seconds."""

    def __init__(self, first: float = 0.1, longest: float = 10) -> None:
        self.first = first
        self.longest = longest
        self._delay = 0.0

    def next(self) -> float:
        """How long to wait after one more failure."""
        self._delay = min(2 * self._delay or self.first, self.longest)
        return self._delay

    def reset(self) -> None:
        """Begin again from ``first``, as after a success."""
        self._delay = 0.0
