"""A secret is stored as it is, and shown as a mask by code that knows no types."""

import dataclasses
from typing import Annotated, Any

import pydantic
import pytest
from pydantic import Secret, SecretBytes, SecretStr

from trio_durable import Lenient, SerializationError, make_converter
from trio_durable._values import Codec, digest_of, masked, masked_text, plain

from .support import codec

TOKEN = SecretStr("hunter2")
MASK = "**********"


class Login(pydantic.BaseModel):
    user: str
    token: SecretStr


class Pin(Secret[int]):
    pass


@dataclasses.dataclass
class Note:
    about: Any


SECRETS = [
    (SecretStr, TOKEN, MASK),
    (SecretBytes, SecretBytes(b"hunter2"), MASK),
    (Pin | None, Pin(1234), MASK),
    (Secret[list[str]], Secret(["hunter2"]), MASK),
    (list[str | SecretStr | None], ["a", TOKEN, None], ["a", MASK, None]),
    (list[SecretStr | SecretBytes], [TOKEN, SecretBytes(b"a")], [MASK, MASK]),
    (dict[SecretStr, int], {TOKEN: 1}, {MASK: 1}),
    (dict[Pin, int], {Pin(1234): 1}, {MASK: 1}),
    (Login, Login(user="ada", token=TOKEN), {"user": "ada", "token": MASK}),
    (Annotated[Login, Lenient], Login(user="ada", token=TOKEN), {"user": "ada", "token": MASK}),
    (Note, Note([TOKEN]), {"about": [MASK]}),
]


@pytest.mark.parametrize(("annotation", "value", "shown"), SECRETS)
def test_a_secret_comes_back_and_is_shown_as_a_mask(annotation, value, shown):
    shape = codec.shape(annotation)
    assert shape.decode(stored := shape.encode(value)) == value
    assert masked(stored) == masked(codec.encode_untyped(value)) == shown


@pytest.mark.parametrize("annotation", [SecretStr, SecretStr | None, str | SecretStr])
def test_one_that_is_sent_is_read_as_a_secret(annotation):
    assert codec.shape(annotation).decode(codec.encode_untyped(TOKEN)) == TOKEN


@pytest.mark.parametrize("annotation", [str, str | None, Any])
def test_or_as_its_text_if_that_is_what_the_reader_wants(annotation):
    assert codec.shape(annotation).decode(codec.encode_untyped(TOKEN)) == "hunter2"


def test_it_is_masked_in_an_exception_and_in_the_output_of_a_hook():
    assert "hunter2" not in masked_text(codec.shape(KeyError).encode(KeyError(TOKEN)))
    converter = make_converter()
    converter.register_unstructure_hook(Login, lambda login: login.model_dump())
    converter.register_structure_hook(Login, lambda data, _: Login(**data))
    shape = Codec(converter).shape(Login)
    assert masked(shape.encode(Login(user="ada", token=TOKEN)))["token"] == MASK


@pytest.mark.parametrize("stored", [b'{"$pytype":"#0",%b}', b"{%b}"])
def test_older_data_and_json_from_outside_are_marked_once_they_are_read(stored):
    shape, stored = codec.shape(Login), stored % b'"user":"ada","token":"hunter2"'
    login, completed = shape.decode_completed(stored)
    assert login.token == TOKEN and masked(completed)["token"] == MASK
    assert plain(completed) == plain(stored) and digest_of(completed) == digest_of(stored)
    assert codec.same_untyped(stored, codec.encode_untyped(login))


@pytest.mark.parametrize(
    ("annotation", "sent"),
    [(int, TOKEN), (int | None, TOKEN), (Pin, "hunter2"), (Login, {"token": "hunter2"})],
)
def test_a_refusal_does_not_show_it(annotation, sent):
    with pytest.raises(SerializationError) as refusal:
        codec.shape(annotation).decode(codec.encode_untyped(sent))
    assert "hunter2" not in f"{refusal.value} {refusal.value.__cause__}"
