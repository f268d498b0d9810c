"""Finding the user's durable functions by a reference such as ``package.module:functions``."""

from .._functions.function import AnyFunction, Function
from .._processes.loading import LoadError, load_converter, load_list

__all__ = ["LoadError", "load_converter", "load_functions"]


def load_functions(reference: str) -> list[AnyFunction]:
    """The durable function, or the list of them, that a reference names."""
    return load_list(
        reference,
        lambda found: isinstance(found, Function),
        "name a list of functions that are decorated with @durable.function",
    )
