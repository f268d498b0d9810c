"""The serialization boundary: values, arguments and exceptions to JSON bytes and back."""

from ._annotations import signature_of, underlying
from ._codec import Codec
from ._converter import make_converter
from ._error_record import ErrorSummary, describe_error
from ._json import plain, same_plain
from ._shape import Shape
from ._signature import Signature, same_untyped_arguments
from ._untyped import JsonObject

__all__ = [
    "Codec",
    "ErrorSummary",
    "JsonObject",
    "Shape",
    "Signature",
    "describe_error",
    "make_converter",
    "plain",
    "same_plain",
    "same_untyped_arguments",
    "signature_of",
    "underlying",
]
