import json
import subprocess
import sys
import threading
import traceback
import urllib.error

import attrs
import pydantic
import pytest

from trio_durable._errors import RemoteError, SerializationError
from trio_durable._values import describe_error

from .support import Line, codec, round_trip


class Declined(ConnectionError):
    def __init__(self, *, code, line=None):
        super().__init__(f"declined with {code}")
        self.code, self.line = code, line


@attrs.frozen
class Frozen(Exception):
    code: int


class Busy(Exception):
    def __init__(self):
        self.lock = threading.Lock()

    def __str__(self):
        return f"locked: {self.lock.locked()}"


class Problems(Exception):
    def __len__(self):
        return 0

    def __str__(self):
        return f"{len(self.args)} problems"


class Batch(ExceptionGroup):
    def __new__(cls, errors, job):
        return super().__new__(cls, f"job {job}", errors)

    def __init__(self, errors, job):
        self.job = job


def raised(fn, *args):
    try:
        fn(*args)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def throw(error):
    raise error


def copy_of(error):
    return codec.decode_error(codec.encode_error(error))


def unloaded(error):
    """As another process would read it, which has never imported this module."""
    return codec.decode_error(codec.encode_error(error).replace(__name__.encode(), b"this"))


def outline(error):
    return type(error), [outline(member) for member in getattr(error, "exceptions", ())]


@pytest.mark.parametrize(
    "error",
    [
        ValueError(),
        KeyError(("a", 1)),
        StopIteration(3),
        OSError(2, "missing", "a.txt", None, "b.txt"),
        TimeoutError("slow"),
        raised(b"\xff".decode),
        raised("é".encode, "ascii"),
        raised(json.loads, "{"),
        raised(compile, "1 +", "a.py", "exec"),
        raised(getattr, 1, "missing"),
        ModuleNotFoundError("no such module", name="a"),
        subprocess.CalledProcessError(2, ["ls"], b"out"),
        Declined(code=402),
        Frozen(3),
        Problems(1, 2),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_comes_back_as_its_own_class_with_its_args_and_message(error):
    copy = copy_of(error)
    assert (type(copy), copy.args, str(copy)) == (type(error), error.args, str(error))


@pytest.mark.parametrize(
    "error",
    [
        raised(pydantic.TypeAdapter(int).validate_python, "a"),
        urllib.error.HTTPError("https://example.com", 503, "busy", {}, None),
        raised((b"a" * 10**6 + b"\xff").decode),
        raised(("a" * 10**6 + "é").encode, "ascii"),
        Busy(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_with_state_that_cannot_be_stored_is_still_caught_and_prints_alike(error):
    copy = copy_of(error)
    assert isinstance(copy, type(error))
    assert str(copy) == str(error)
    if isinstance(error, urllib.error.HTTPError):
        error.close()


def test_an_exception_from_an_extension_module_keeps_its_hidden_state():
    error = raised(pydantic.TypeAdapter(list[int]).validate_python, [1, "a"])
    assert copy_of(copy_of(error)).errors() == error.errors()


def test_storable_attributes_keep_their_types():
    copy = copy_of(Declined(code={1: (b"a", {2.0})}, line=Line("a")))
    assert (copy.code, copy.line) == ({1: (b"a", {2.0})}, Line("a"))


def test_an_os_error_keeps_its_number_and_file():
    copy = copy_of(OSError(2, "missing", "a.txt"))
    assert (copy.errno, copy.strerror, copy.filename) == (2, "missing", "a.txt")


def test_the_note_has_the_original_traceback_and_names_what_was_dropped():
    error = Declined(code=402, line=threading.Lock())
    error.add_note("from the user")
    copy = copy_of(raised(throw, error))
    assert copy.__notes__[0] == "from the user"
    assert "in throw" in copy.__notes__[1]
    assert copy.__notes__[1].endswith("Couldn't be stored: line")
    assert not hasattr(copy, "line")


def test_storing_a_copy_again_loses_and_adds_nothing():
    stored = codec.encode_error(raised(throw, Declined(code=402, line=threading.Lock())))
    assert codec.encode_error(codec.decode_error(stored)) == stored


def test_the_cause_and_the_context_are_kept():
    error = ValueError("outer")
    error.__cause__ = KeyError("middle")
    error.__cause__.__context__ = Declined(code=1)
    assert copy_of(error).__cause__.__context__.code == 1


def test_a_cycle_of_causes_ends():
    error = ValueError()
    error.__cause__ = KeyError()
    error.__cause__.__cause__ = error.itself = error
    assert copy_of(error).__cause__.__cause__ is None


def test_a_class_that_is_not_loaded_gives_a_remote_error_with_its_nearest_base():
    copy = unloaded(Declined(code=402))
    assert isinstance(copy, RemoteError) and isinstance(copy, ConnectionError)
    assert not isinstance(copy, Declined)
    assert (type(copy).__name__, str(copy), copy.code) == ("Declined", "declined with 402", 402)
    assert "this" not in sys.modules


def test_a_remote_error_stored_again_is_its_own_class_where_that_is_loaded():
    stored = codec.encode_error(unloaded(Declined(code=402)))
    assert type(codec.decode_error(stored.replace(b'"this"', f'"{__name__}"'.encode()))) is Declined


@pytest.mark.parametrize("name", ["print", "SystemExit", "KeyboardInterrupt", "dict"])
def test_a_stored_name_gives_nothing_but_an_ordinary_exception(name):
    stored = json.dumps({"module": "builtins", "name": name, "message": "a", "args": ["a"]})
    assert isinstance(codec.decode_error(stored.encode()), RemoteError)


def test_a_local_class_is_the_one_that_the_latest_call_defined():
    def define():
        class Local(Exception):
            pass

        return Local

    first = define()
    stored = codec.encode_error(first())
    assert type(codec.decode_error(stored)) is first
    second = define()
    assert type(codec.decode_error(stored)) is second


def test_a_class_from_a_script_is_found_when_the_script_is_imported(tmp_path):
    (tmp_path / "shop.py").write_text(
        "from trio_durable._values import Codec\n"
        "class Sold(Exception): pass\n"
        "if __name__ == '__main__': print(Codec().encode_error(Sold()).decode())\n"
    )
    stored = subprocess.check_output([sys.executable, "shop.py"], cwd=tmp_path)
    check = f"import shop; assert type(shop.Codec().decode_error({stored!r})) is shop.Sold"
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)


def test_a_group_keeps_its_shape():
    group = ExceptionGroup("both", [KeyError(1), Batch([Declined(code=1), Frozen(2)], job=7)])
    copy = copy_of(group)
    assert outline(copy) == outline(group)
    assert (copy.message, copy.exceptions[1].job) == ("both", 7)


def test_except_star_matches_members_whose_class_is_not_loaded():
    matched = []
    try:
        raise unloaded(Batch([KeyError(1), Declined(code=1)], job=7))
    except* ConnectionError as group:
        matched.append(group.exceptions[0].code)
    except* KeyError as group:
        matched.append(group.exceptions[0].args)
    assert matched == [1, (1,)]


def test_an_exception_can_be_a_value():
    copy = round_trip(list[int | Exception], [1, Declined(code=402)])
    assert (copy[0], type(copy[1]), copy[1].code) == (1, Declined, 402)


def test_an_exception_that_cannot_be_printed_is_still_stored():
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

    assert type(copy_of(Mute("\ud800"))) is Mute


def test_a_summary_has_the_class_the_message_and_every_member():
    group = raised(throw, ExceptionGroup("both", [KeyError(1), Declined(code=402)]))
    summary = describe_error(codec.encode_error(group))
    assert (summary.type, summary.message) == ("ExceptionGroup", "both (2 sub-exceptions)")
    assert all(part in summary.traceback for part in ("in throw", "KeyError: 1", "with 402"))


@pytest.mark.parametrize("read", [codec.decode_error, describe_error])
@pytest.mark.parametrize("stored", [b"", b"[]", b'{"name": 1}', b'"\xff"'])
def test_other_data_is_not_taken_for_an_exception(read, stored):
    with pytest.raises(SerializationError, match="isn't a stored exception"):
        read(stored)


@pytest.mark.parametrize("read", [codec.decode_error, describe_error])
@pytest.mark.parametrize("depth", [300, 480, 100_000])
def test_a_stored_exception_nested_deeper_than_any_that_is_written_is_refused(read, depth):
    start = b'{"module": "builtins", "name": "ExceptionGroup", "message": "", "exceptions": ['
    with pytest.raises(SerializationError):
        read(start * depth + b"]}" * depth)


@pytest.mark.parametrize("cls", [UnicodeDecodeError, UnicodeEncodeError, UnicodeTranslateError])
@pytest.mark.parametrize("subject", [1.5, "a", ["scalar", ["bytes", "YQ=="]]])
def test_a_unicode_error_that_points_outside_its_text_is_safe_to_print(cls, subject):
    # CPython prints these without checking the type of the text or the sign of the index.
    attributes = {"object": subject, "start": -(2**40), "end": 1 - 2**40}
    record = {"module": "builtins", "name": cls.__name__, "message": "a", "attributes": attributes}
    copy = codec.decode_error(json.dumps(record).encode())
    assert isinstance(copy, cls)
    assert traceback.format_exception_only(copy)[0].endswith(": a\n")
