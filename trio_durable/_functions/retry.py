"""When a failed step is tried again."""

import math
import random
from collections.abc import Callable

import attrs

from .._checks import Duration, check_count, check_duration, check_positive, shown
from .._errors import leaves

_Types = type[Exception] | tuple[type[Exception], ...]
_Rule = _Types | Callable[[Exception], bool | Duration | None]


def _check_rule(rule: _Rule) -> _Rule:
    types = tuple(rule) if isinstance(rule, tuple | list | set) else (rule,)
    if all(isinstance(each, type) and issubclass(each, Exception) for each in types):
        return rule if isinstance(rule, type) else types  # type: ignore[return-value]
    if isinstance(rule, type) or not callable(rule):
        raise TypeError(
            f"on must be a subclass of Exception, a tuple of them or a predicate, got {shown(rule)}"
        )
    return rule


def _initial(value: Duration) -> float:
    return check_duration(value, "initial")


def _maximum(value: Duration) -> float:
    return check_duration(value, "maximum")


@attrs.frozen(kw_only=True)
class Retry:
    """Which failures of a step to try again, how often and how soon.

    Failed attempts and the time of the next are stored, so both hold across a crash. After the
    last attempt the workflow gets the step's own exception.

    :param on: Exception types, or a predicate on the exception that returns whether to retry or
        how long to wait first (0 for at once; ``maximum`` doesn't shorten it). An exception group
        is retried if every exception in it is.
    :param attempts: How many in all, the first included.
    :param initial: The wait after the first failure.
    :param factor: What each further failure multiplies the wait by.
    :param maximum: The longest wait.
    :param jitter: Shorten each wait at random by up to a half, to spread retries out.
    """

    on: _Rule = attrs.field(converter=_check_rule)
    attempts: int = 5
    initial: float = attrs.field(default=0.1, converter=_initial)
    factor: float = 2
    maximum: float = attrs.field(default=60, converter=_maximum)
    jitter: bool = True

    def __attrs_post_init__(self) -> None:
        check_count(self.attempts, "attempts")
        if check_positive(self.factor, "factor") < 1:
            raise ValueError(f"factor must be 1 or more, got {self.factor!r}")


def backoff(policy: Retry, attempt: int) -> float:
    """Seconds to wait after this attempt has failed."""
    try:
        delay = min(policy.initial * math.pow(policy.factor, attempt - 1), policy.maximum)
    except OverflowError:
        delay = policy.maximum if policy.initial else 0
    return delay * random.uniform(0.5, 1) if policy.jitter else delay


def delay_after(policy: Retry, attempt: int, error: Exception) -> float | None:
    """Seconds to wait before the next attempt, or None if there is to be none."""
    if attempt >= policy.attempts:
        return None
    rule = policy.on
    delays = []
    for leaf in leaves(error):
        verdict = isinstance(leaf, rule) if isinstance(rule, type | tuple) else rule(leaf)
        if verdict is False or verdict is None:
            return None
        if verdict is True:
            delays.append(backoff(policy, attempt))
        else:
            # A Retry-After date that has passed gives a negative delay, which means now.
            past = abs(verdict) != verdict
            delays.append(0 if past else check_duration(verdict, "the retry predicate's delay"))
    return max(delays)
