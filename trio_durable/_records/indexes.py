"""The lists of executions in the ordered map, which the filters of a listing read.

A list is a key prefix. Under it, each member's serial maps to its id, so all lists are in order of
creation and can be joined by seeking. The stores themselves list by status and by id.
"""

from functools import lru_cache

from . import keys
from .execution import Execution

# Each execution is in one list under these two, + the digest of its function. That one key serves
# both the function filter and the roots filter, so an untagged start writes only one.
ROOTS = keys.INDEX + b"r"
CHILDREN = keys.INDEX + b"c"

RETRYING = keys.INDEX + b"y"
_TAG = keys.INDEX + b"t"


@lru_cache(maxsize=1024)
def function_list(function: str, *, roots: bool) -> bytes:
    """The list of a function's executions that are roots, or else of those that are children."""
    return (ROOTS if roots else CHILDREN) + keys.digest(function)


def tag_list(name: str, value: str) -> bytes:
    """The list of the executions that have a tag. A name has no NUL, so no two pairs look alike."""
    return _TAG + keys.digest(f"{name}\0{value}")


def keys_of(execution: Execution) -> list[bytes]:
    """The key of an execution in each list that it belongs in."""
    serial = execution.serial
    found = [function_list(execution.function, roots=execution.origin.parent is None) + serial]
    if execution.tags:
        found += [tag_list(name, value) + serial for name, value in execution.tags.items()]
    if execution.calls.retrying:
        found.append(RETRYING + serial)
    return found
