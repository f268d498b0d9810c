"""The serialization boundary: values, arguments and exceptions to JSON bytes and back.

`Codec` is the way in. For each annotation, cattrs picks a hook (`converter`): the user's own, or
one that builds a *form* (`compiler`). A form checks a value and turns it into *data*, which is
parsed JSON (`data`), and back. A `Shape` wraps one form to store a result as bytes, and a
`Signature` wraps several to store a call's arguments.
"""

from .annotations import signature_of, underlying
from .codec import Codec
from .converter import make_converter
from .errors import ErrorRecord, ErrorSummary, describe_error, parse_error
from .expectation import Expectation, bytes_in, changed_bytes, expectation_of
from .lenient import Lenient
from .renames import declare_renames, spellings
from .shape import Shape
from .signature import Signature, as_written, same_untyped_arguments, with_defaults_of
from .tags import digest_of, masked, masked_text, plain, same_digest, same_plain
from .twins import Twin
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
    "Twin",
    "as_written",
    "bytes_in",
    "changed_bytes",
    "declare_renames",
    "describe_error",
    "digest_of",
    "expectation_of",
    "make_converter",
    "masked",
    "masked_text",
    "parse_error",
    "plain",
    "same_digest",
    "same_plain",
    "same_untyped_arguments",
    "signature_of",
    "spellings",
    "underlying",
    "with_defaults_of",
]
