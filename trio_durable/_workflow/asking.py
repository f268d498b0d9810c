"""``ctx.ask``: a request from one workflow to another."""

from typing import Any, Self, TypeVar

from typing_extensions import TypeForm

from .._checks import check_name
from .._core.recorder import whole
from .._core.serving import Asking
from .._errors import LimitExceeded, SerializationError
from .._records import keys
from .._records.journal import Kind
from .._records.requests import Question
from .._values import Shape, plain
from .calls import Call
from .workflow import Workflow

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class AskCall(Call[T_co]):
    """The `Call` that `Context.ask` gives. It takes `returns`, `key` and ``timeout``."""

    _kind = Kind.ASK
    _options = ("returns", "key", "timeout")
    _shape: Shape | None = None
    _key: str | None = None

    def __init__(
        self, workflow: Workflow, id: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._workflow = workflow
        self._id = check_name(id, "an execution's id")
        self._name = check_name(name, "a handler's name")
        self._arguments = workflow.codec.encode_untyped_arguments(args, kwargs)
        self._forgettable = False

    def returns(self, type: TypeForm[T], /) -> "AskCall[T]":
        """Read the answer as this type, and not as plain data."""
        self._shape = self._set("returns", lambda: self._workflow.codec.shape(type))
        retyped: AskCall[Any] = self
        return retyped

    def key(self, key: str, /) -> Self:
        """Share one request, and its answer, with everyone who asks this name under this key."""
        self._key = self._set("key", lambda: check_name(key, "a request's key"))
        return self

    async def _make(self, id: str | None) -> Any:
        workflow, codec = self._workflow, self._workflow.codec
        branch = workflow.turns.enter() or await workflow.turns.refuse()
        id = id or branch.next_id()
        recorded = b'{"id":%b,"arguments":%b}' % (codec.encode_untyped(self._id), self._arguments)
        call = workflow.recorder.call(id, Kind.ASK, self._name, recorded, timeout=self._timeout)
        if self._key is None:
            request_id = keys.digest(f"ask {id}", workflow.run.execution.token)
        else:
            request_id = keys.request_id(self._name, self._key)
        question = Question(self._id, self._name, self._arguments, request_id, bool(self._key))
        data = await workflow.wait(Asking(workflow.calls, call, question, self._misfit), branch)
        decode = whole(plain) if self._shape is None else self._shape.decode_completed
        return workflow.recorder.decode(call, decode, data)

    def _misfit(self, answer: bytes) -> bytes | None:
        try:
            if self._shape is not None:
                self._shape.decode(answer)
        except (SerializationError, LimitExceeded) as error:
            unfit = SerializationError(f"the answer to {self._name!r}: {error}")
            return self._workflow.codec.encode_error(unfit)
        return None
