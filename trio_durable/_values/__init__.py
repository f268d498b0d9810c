"""The serialization boundary: values, arguments and exceptions to JSON bytes and back.

`Codec` is the way in. For each annotation, cattrs picks a hook (`converter`): the user's own, or
one that builds a *form* (`compiler`). A form checks a value and turns it into *data*, which is
parsed JSON (`data`), and back. A `Shape` wraps one form to store a result as bytes, and a
`Signature` wraps several to store a call's arguments.
"""

from .annotations import signature_of, underlying
from .codec import Codec
from .converter import make_converter
from .data import plain, same_plain
from .errors import ErrorRecord, ErrorSummary, describe_error, parse_error
from .expectation import Expectation, expectation_of
from .lenient import Lenient
from .shape import Shape
from .signature import Signature, same_untyped_arguments
from .untyped import JsonObject

__all__ = [
    "Codec",
    "ErrorRecord",
    "ErrorSummary",
    "Expectation",
    "JsonObject",
    "Lenient",
    "Shape",
    "Signature",
    "describe_error",
    "expectation_of",
    "make_converter",
    "parse_error",
    "plain",
    "same_plain",
    "same_untyped_arguments",
    "signature_of",
    "underlying",
]
