"""Finding the user's objects by a reference such as ``package.module:functions``."""

import importlib
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import cattrs

from .._errors import DurableError

#: The user's modules that `load` is in the middle of importing.
importing: list[str] = []


class LoadError(DurableError, ImportError):
    """A reference is malformed, can't be imported, or names the wrong kind of thing."""


def split_reference(reference: object, what: str = "functions") -> tuple[str, str]:
    """The module and the attribute. ``app/flows.py:all`` is read as ``app.flows:all``."""
    example = f"'package.module:{what}'"
    if not isinstance(reference, str):
        raise TypeError(
            f"{what} must be a str such as {example}, which each process imports for itself; "
            f"got {type(reference).__name__}"
        )
    module, _, attribute = (part.strip() for part in reference.partition(":"))
    if "/" in module or module.endswith(".py"):
        module = os.path.relpath(module).removesuffix(".py").replace("/", ".")
    if module.startswith("."):
        raise LoadError(
            f"{reference!r} is relative or lies outside the current directory; run from the "
            f"project's root and write {example}"
        )
    if not module or not all(part.isidentifier() for part in attribute.split(".")):
        raise LoadError(f"the {what} must be named as MODULE:NAME, such as {example}")
    return module, attribute


def importable(reference: str, what: str) -> str:
    """The reference as another process must write it, whose ``__main__`` is not ours."""
    module, attribute = split_reference(reference, what)
    if module == "__main__":
        main = sys.modules[module]
        if main.__spec__ is not None:
            module = main.__spec__.name
        elif hasattr(main, "__file__"):
            module = Path(main.__file__ or "").stem
        else:
            raise LoadError(f"another process can't import {reference}; move it into a module")
    return f"{module}:{attribute}"


def load(reference: str, what: str) -> object:
    """Import the object that a reference names, looking in the current directory first."""
    module, attribute = split_reference(reference, what)
    found = _import(module)
    for name in attribute.split("."):
        if not hasattr(found, name):
            raise LoadError(f"module {module!r} has no {attribute!r}; define the {what} there")
        found = getattr(found, name)
    return found


def _import(module: str) -> object:
    here = os.getcwd()
    if sys.path[:1] not in ([here], [""]):
        sys.path.insert(0, here)
    importing.append(module)
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise LoadError(
                f"there is no module {module!r} in {here} or on the import path; check its "
                "spelling, and run from the directory that holds it"
            ) from None
        raise LoadError(f"importing {module!r} failed:\n{users_traceback(error)}") from None
    finally:
        importing.remove(module)


def users_traceback(error: BaseException) -> str:
    """An exception as Python prints it, without the frames that only led to the user's code."""
    summary = traceback.TracebackException.from_exception(error)
    machinery = (os.path.dirname(importlib.__file__), "<frozen ")
    frames = [each for each in summary.stack if not each.filename.startswith(machinery)]
    ours = f"{Path(__file__).parent.parent}{os.sep}"
    summary.stack[:] = itertools.dropwhile(lambda each: each.filename.startswith(ours), frames)
    return "".join(summary.format()).rstrip()


def load_list(reference: str, accepts: Callable[[object], bool], remedy: str) -> list[Any]:
    """The function, or the list of them, that a reference names."""
    found = load(reference, "functions")
    if accepts(found):
        return [found]
    if not isinstance(found, Iterable) or isinstance(found, str | bytes | Mapping):
        raise LoadError(f"{reference} is a {type(found).__name__}; {remedy}")
    functions = list(found)
    if not functions:
        raise LoadError(f"{reference} is empty; {remedy}")
    for each in functions:
        if not accepts(each):
            raise LoadError(f"{reference} holds {getattr(each, '__name__', each)!r}; {remedy}")
    return functions


def load_converter(reference: str) -> cattrs.Converter:
    """The converter that a reference names, or that the function it names returns."""
    found = load(reference, "converter")
    try:
        found = found() if callable(found) else found
    except Exception as error:
        raise LoadError(f"calling {reference} failed:\n{users_traceback(error)}") from None
    if not isinstance(found, cattrs.Converter):
        raise LoadError(
            f"{reference} gives a {type(found).__name__}; name a converter from "
            "durable.make_converter(), or a function that returns one"
        )
    return found
