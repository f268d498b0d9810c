"""The lists of executions in the ordered map, which the filters of a listing read; and tags.

A list is a key prefix. Under it, each member's place maps to its id. In most lists the place is the
serial, so they are in order of creation and can be joined by seeking. In the lists of endings it is
the time of the end and then the serial. The stores themselves list by status and by id.
"""

from collections.abc import Mapping
from functools import lru_cache

from .._checks import check_name
from .._errors import LimitExceeded
from . import keys
from .execution import FINAL, Execution, Status

MAX_TAGS = 20

# Each execution is in one list under these two, + `function_part` + `target_part`. That one key
# serves the filters for a function, a target and roots, so an untagged start writes only one.
ROOTS = keys.INDEX + b"r"
CHILDREN = keys.INDEX + b"c"

RETRYING = keys.INDEX + b"y"
_TAG = keys.INDEX + b"t"
ERRORS = keys.INDEX + b"e"  # + digest of the error

# Lists of endings. `keys.FINISHED` has them all, so the usual ending needs no list of its own.
ENDED_AS = {Status.REJECTED: keys.INDEX + b"j", Status.CANCELLED: keys.INDEX + b"x"}
FAILURES = keys.INDEX + b"f"  # + digest of a function and an error
ENDING_BYTES = 8 + keys.SERIAL_BYTES


@lru_cache(maxsize=1024)
def function_part(function: str) -> bytes:
    """What stands for a function in the name of a list."""
    return keys.digest(function)


@lru_cache(maxsize=1024)
def target_part(target: str) -> bytes:
    """What stands for a target. Targets are few, and two that clash only share a list."""
    return keys.digest(target)[:4]


def tag_list(name: str, value: str) -> bytes:
    """The list of the executions that have a tag. A name has no NUL, so no two pairs look alike."""
    return _TAG + keys.digest(f"{name}\0{value}")


def error_list(error: str) -> bytes:
    """The list of the executions that a class of exception rejected."""
    return ERRORS + keys.digest(error)


def failure_list(function: str, error: str) -> bytes:
    """The list of the endings of one function by one class of exception."""
    return FAILURES + keys.digest(f"{function}\0{error}")


def ending_of(execution: Execution) -> bytes:
    """A finished execution's place in the lists of endings."""
    return keys.time(execution.updated_at) + execution.serial


def keys_of(execution: Execution) -> list[bytes]:
    """The key of an execution in each list that it belongs in, apart from `keys.FINISHED`."""
    serial, kind = execution.serial, CHILDREN if execution.origin.parent else ROOTS
    found = [kind + function_part(execution.function) + target_part(execution.target) + serial]
    if execution.tags:
        found += [tag_list(name, value) + serial for name, value in execution.tags.items()]
    if execution.calls.retrying:
        found.append(RETRYING + serial)
    if execution.status in FINAL:
        found += keys_of_ending(execution)
    return found


def keys_of_ending(execution: Execution) -> list[bytes]:
    """Those of its keys that it has because of how it ended."""
    if execution.status not in ENDED_AS:
        return []
    ending = ending_of(execution)
    found = [ENDED_AS[execution.status] + ending]
    if execution.status is Status.REJECTED:
        error = execution.error or ""
        found.append(error_list(error) + execution.serial)
        found.append(failure_list(execution.function, error) + ending)
    return found


def check_tags(tags: object) -> dict[str, str]:
    """A copy of some tags that every store can hold. A value may be empty."""
    if not isinstance(tags, Mapping):
        raise TypeError(f"tags must map names to strings, got {type(tags).__name__}; pass a dict")
    check_tag_count(len(tags))
    return {
        check_name(name, "a tag's name"): (
            "" if isinstance(value, str) and not value else check_name(value, f"tag {name!r}")
        )
        for name, value in tags.items()
    }


def check_tag_count(count: int) -> None:
    """Raise `LimitExceeded` if one execution can't have this many tags."""
    if count > MAX_TAGS:
        raise LimitExceeded(
            f"an execution has at most {MAX_TAGS} tags, inherited ones included, and this makes "
            f"{count}; tag only what you search by"
        )
