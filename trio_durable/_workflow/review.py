"""Reading the source of workflows for mistakes, before they run.

It finds calls of the `hazards` on paths that no test takes, and code that depends on the order of a
set, which no one process can see. It follows names, annotations and calls of the user's own
functions, and knows nothing of any other value. What it doesn't know, it doesn't report.
"""

import ast
import builtins
import functools
import inspect
import linecache
import os
import sys
import types
import typing
from collections import ChainMap, abc, deque
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any
from uuid import UUID

import attrs

from .._functions.function import AnyFunction, Definition, Function, definition_of
from . import hazards
from .context import Context

_Def = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

_DEEPEST_CALL = 20
# Their hashes are the same in every process, and so is the order of a set of them.
_STABLE = (int, float, Decimal, UUID)
_KEEP_ORDER = (list, tuple, deque, iter, next, enumerate, zip, map, filter, reversed, str, repr)
_SAME_MEMBERS = ("copy", "keys", "values", "items", "union", "intersection", "difference")
_OPTIONS = ("timeout", "retry", "priority", "target", "throttle", "spawn")
_STARTS = ("start_soon", "spawn", "push", "create_task")


# What is known of a value. None stands for nothing.


@attrs.frozen(eq=False)
class _Known:
    """The very object: a module, a function or a constant."""

    object: Any


@attrs.frozen(eq=False)
class _Typed:
    """An instance of an annotation."""

    hint: Any


@attrs.frozen(eq=False)
class _Method:
    """A function, and the value that it is bound to."""

    function: Any
    receiver: "_Fact"


@attrs.frozen(eq=False)
class _Closure:
    """A function that is defined inside the code being read."""

    node: _Def
    reader: "_Reader"


@attrs.frozen(eq=False)
class _Unordered:
    """A set, or a dict made from one. It is a sound value, until its order is used."""


@attrs.frozen(eq=False)
class _Shuffled:
    """A value that has taken in the order of a set, at this place."""

    where: str


_Fact = _Known | _Typed | _Method | _Closure | _Unordered | _Shuffled | None


def review(functions: Iterable[AnyFunction], *, everything: bool = False) -> list[str]:
    """Where these workflows, and the code that they name, depend on the order of a set.

    With ``everything``, also where they make a call that would block them.
    """
    found: dict[str, bool] = {}
    for fn in map(definition_of, functions):
        if fn.role == "workflow":
            found |= _findings(fn)
    return [reason for reason, is_order in found.items() if is_order or everything]


@functools.lru_cache(maxsize=256)
def _findings(fn: Definition) -> dict[str, bool]:
    tour = _Tour()
    tour.workflow(fn, [], {}, 0)
    return tour.found


class _Tour:
    """The reading of one workflow, with all that it leads to."""

    def __init__(self) -> None:
        # Each reason, and whether it is about the order of a set.
        self.found: dict[str, bool] = {}
        self.on_asyncio = False
        self._results: dict[object, _Fact] = {}

    def workflow(
        self, fn: Definition, args: Sequence[_Fact], kwargs: dict[str, _Fact], depth: int
    ) -> _Fact:
        hazards.adopt(fn.plain)
        outer, self.on_asyncio = self.on_asyncio, fn.loop == "asyncio"
        result = self.follow(fn.plain, [_Typed(Context), *args], kwargs, depth)
        self.on_asyncio = outer
        return result

    def follow(
        self, function: Any, args: Sequence[_Fact], kwargs: dict[str, _Fact], depth: int
    ) -> _Fact:
        """Read a function of the user's, or a closure, and give what is known of its result."""
        key = id(function), *map(_summary, args), *map(_summary, kwargs.values()), *kwargs
        if key in self._results or depth > _DEEPEST_CALL:
            return self._results.get(key)
        if isinstance(function, _Closure):
            node, reader = function.node, function.reader.inner(function.node, depth + 1)
            hints = reader.hints_of(node)
        else:
            function = inspect.unwrap(function)
            hints = _hints(function)
            mine = inspect.isfunction(function) and hazards.is_users(function.__globals__)
            if not mine or (found := _source_of(function)) is None:
                return _typed(hints.get("return"))
            node, reader = found, _Reader(self, function, depth + 1)
        self._results[key] = None
        result = reader.read(node, hints, args, kwargs) or _typed(hints.get("return"))
        self._results[key] = result
        self._results[key, "kept alive for its id"] = _Known(function)
        return result


class _Reader(ast.NodeVisitor):
    """Goes through one function in order. Visiting an expression gives its `_Fact`."""

    def __init__(self, tour: _Tour, function: types.FunctionType, depth: int) -> None:
        self._tour, self._function, self._depth = tour, function, depth
        self._name = function.__code__.co_name
        self._names: dict[str, _Fact] = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                self._names[name] = _Known(cell.cell_contents)
            except ValueError:  # It has yet to be assigned.
                self._names[name] = None
        self._result: _Fact = None
        # The place of the enclosing loop over a set, if there is one.
        self._in_loop: str | None = None

    def inner(self, node: _Def, depth: int) -> "_Reader":
        reader = _Reader(self._tour, self._function, depth)
        reader._names, reader._name = dict(self._names), getattr(node, "name", "<lambda>")
        return reader

    def hints_of(self, node: _Def) -> dict[str, Any]:
        return {each.arg: self._hint(each.annotation) for each in _parameters(node)}

    def read(
        self, node: _Def, hints: dict[str, Any], args: Sequence[_Fact], kwargs: dict[str, _Fact]
    ) -> _Fact:
        self._forget(node)
        positional = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        given = dict(zip(positional, args, strict=False)) | kwargs
        for each in _parameters(node):
            self._names[each.arg] = given.get(each.arg) or _typed(hints.get(each.arg))
        if isinstance(node, ast.Lambda):
            return self._of(node.body)
        self._block(node.body)
        return self._result

    def _of(self, node: ast.AST | None) -> _Fact:
        fact: _Fact = None if node is None else self.visit(node)
        return fact

    def _block(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self.visit(node)

    def _forget(self, node: ast.AST) -> None:
        """Nothing is known of the names that this code assigns."""
        for each in ast.walk(node):
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                self._names[each.id] = None
            elif isinstance(each, ast.arg):
                self._names[each.arg] = None

    def _where(self, node: ast.expr) -> str:
        return f"{self._function.__code__.co_filename}:{node.lineno} (in {self._name})"

    def _depends_on_order(self, where: str) -> None:
        reason = (
            f"workflow code at {where} depends on the order of a set, which differs between "
            "processes, so a replay could mix its results up; use sorted(...)"
        )
        self._tour.found[reason] = True

    def _report(self, hazard: hazards.Hazard | None, node: ast.expr) -> None:
        if hazard is not None and not (self._tour.on_asyncio and hazard.is_asyncios):
            self._tour.found[hazard.explain(self._where(node), None, self._tour.on_asyncio)] = False

    def _order_in(self, fact: _Fact, node: ast.expr) -> str | None:
        """If going through a value meets the order of a set, where that came in."""
        if isinstance(fact, _Shuffled):
            return fact.where
        return self._where(node) if _is_unordered(fact) else None

    def _hint(self, node: ast.expr | None) -> Any:
        fact = self._of(node)
        return fact.object if isinstance(fact, _Known) else None

    # Statements.

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        # A decorator may make a step of it.
        self._names[node.name] = None if node.decorator_list else _Closure(node, self)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._names[node.name] = None

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        # Only what is loaded already: reading code imports nothing.
        for each in node.names:
            if isinstance(node, ast.Import):
                name = each.name if each.asname else each.name.partition(".")[0]
                found = sys.modules.get(name)
            else:
                module = None if node.level else sys.modules.get(node.module or "")
                name, found = each.name, getattr(module, each.name, None)
            self._names[each.asname or name] = None if found is None else _Known(found)

    visit_ImportFrom = visit_Import

    def _assign(self, target: ast.expr | None, fact: _Fact) -> None:
        if isinstance(target, ast.Name):
            self._names[target.id] = fact
        elif isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
            fills_dict = _origin(self._of(target.value)) is dict
            if self._in_loop is not None and fills_dict:
                self._names[target.value.id] = _Unordered()
        elif target is not None:
            self._forget(target)

    def visit_Assign(self, node: ast.Assign) -> None:
        fact = self._of(node.value)
        for target in node.targets:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                facts = [self._of(each) for each in node.value.elts]
                for each, part in zip(target.elts, facts, strict=False):
                    self._assign(each, part)
            else:
                self._assign(target, fact)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        fact, declared = self._of(node.value), _typed(self._hint(node.annotation))
        self._assign(node.target, fact if isinstance(fact, _Shuffled) else declared or fact)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> _Fact:
        self._assign(node.target, fact := self._of(node.value))
        return fact

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        before, added = self._of(node.target), self._of(node.value)
        if _origin(before) in (str, list, tuple):
            if where := self._in_loop or self._order_in(added, node.value):
                self._assign(node.target, _Shuffled(where))
        elif _origin(before) is set and _is_unordered(added):
            self._assign(node.target, added)

    def visit_Return(self, node: ast.Return) -> None:
        fact = self._of(node.value)
        if not isinstance(self._result, _Shuffled):
            self._result = fact or self._result

    def visit_If(self, node: ast.If | ast.IfExp) -> _Fact:
        test, paths = node.test, [node.body, node.orelse]
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test, paths = test.operand, paths[::-1]
        if isinstance(test, ast.Await) and self._is_call_of(test.value, "patched"):
            paths.pop()  # The old path is kept for recorded history, which is not judged.
        self._of(test)
        facts = [
            self._of(ast.Module(each, []) if isinstance(each, list) else each) for each in paths
        ]
        return facts[0] if len({*map(_summary, facts)}) == 1 else None

    visit_IfExp = visit_If

    def visit_With(self, node: ast.With | ast.AsyncWith) -> None:
        for item in node.items:
            if self._is_call_of(item.context_expr, "unchecked"):
                self._forget(node)
                return
            self._of(item.context_expr)
            self._assign(item.optional_vars, None)
        self._block(node.body)

    visit_AsyncWith = visit_With

    def _is_call_of(self, node: ast.expr, method: str) -> bool:
        return isinstance(node, ast.Call) and getattr(node.func, "attr", None) == method

    def _loop(self, target: ast.expr, over: ast.expr, body: Sequence[ast.AST]) -> str | None:
        """Begin a loop. If its order is a set's, say where that came in."""
        fact = self._of(over)
        self._assign(target, _member_of(fact))
        if (where := self._order_in(fact, over)) is None:
            return None
        inside = [each for node in body for each in ast.walk(node)]
        variables = {each.id for each in ast.walk(target) if isinstance(each, ast.Name)}
        if not any(isinstance(each, ast.Name) and each.id in variables for each in inside):
            return None
        for each in inside:
            waits = isinstance(each, ast.Await | ast.AsyncWith | ast.AsyncFor)
            if waits or getattr(each, "attr", None) in _STARTS:
                self._depends_on_order(where)
            elif isinstance(each, ast.Yield) or (
                isinstance(each, ast.Return) and getattr(each.value, "id", None) in variables
            ):
                self._result = _Shuffled(where)
        return where

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        outer = self._in_loop
        self._in_loop = self._loop(node.target, node.iter, node.body) or outer
        self._block(node.body)
        self._in_loop = outer
        self._block(node.orelse)

    visit_AsyncFor = visit_For

    # Expressions.

    def visit_ListComp(self, node: _Comprehension) -> _Fact:
        outside = dict(self._names)
        parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        parts += [test for each in node.generators for test in each.ifs]
        orders = [self._loop(each.target, each.iter, parts) for each in node.generators]
        member = [self._of(part) for part in parts][0]  # noqa: RUF015
        self._names, where = outside, next(filter(None, orders), None)
        if isinstance(node, ast.SetComp):
            return _set_of(member)
        if isinstance(node, ast.DictComp):
            return _Unordered() if where else _Typed(dict)
        return _Shuffled(where) if where else _Typed(list[_hint_of(member)])  # type: ignore[misc]

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Constant(self, node: ast.Constant) -> _Fact:
        return _Known(node.value)

    def visit_Lambda(self, node: ast.Lambda) -> _Fact:
        return _Closure(node, self)

    def visit_Await(self, node: ast.Await) -> _Fact:
        return self._of(node.value)

    def visit_Name(self, node: ast.Name) -> _Fact:
        if node.id in self._names:
            return self._names[node.id]
        scope = ChainMap(self._function.__globals__, vars(builtins))
        return _Known(scope[node.id]) if node.id in scope else None

    def visit_Set(self, node: ast.Set) -> _Fact:
        sets = [_set_of(self._of(each)) for each in node.elts]
        if len(sets) == 1 and not isinstance(node.elts[0], ast.Starred):
            return _Typed(set)
        return next(filter(_is_unordered, sets), sets[0])

    def visit_List(self, node: ast.List | ast.Tuple) -> _Fact:
        facts = [self._of(each) for each in node.elts]
        if isinstance(node, ast.Tuple) and all(isinstance(each, _Known) for each in facts):
            return _Known(tuple(each.object for each in facts if isinstance(each, _Known)))
        return _shuffled(facts) or _Typed(list[_hint_of(next(iter(facts), None))])  # type: ignore[misc]

    visit_Tuple = visit_List

    def visit_Dict(self, node: ast.Dict) -> _Fact:
        return _shuffled(map(self._of, [*node.keys, *node.values])) or _Typed(dict)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> _Fact:
        return _shuffled(map(self._of, node.values)) or _Typed(str)

    def visit_Starred(self, node: ast.Starred | ast.FormattedValue) -> _Fact:
        where = self._order_in(self._of(node.value), node.value)
        return None if where is None else _Shuffled(where)

    visit_FormattedValue = visit_Starred

    def visit_BinOp(self, node: ast.BinOp) -> _Fact:
        sides = self._of(node.left), self._of(node.right)
        if isinstance(node.op, ast.BitOr | ast.BitAnd | ast.BitXor | ast.Sub):
            keys = any(self._is_call_of(each, "keys") for each in (node.left, node.right))
            if keys or any(map(_is_unordered, sides)):
                return _Unordered()
        is_path = isinstance(node.op, ast.Div) and hasattr(_origin(sides[0]), "read_text")
        return _Typed(_origin(sides[0])) if is_path else _shuffled(sides)

    def visit_Subscript(self, node: ast.Subscript) -> _Fact:
        whole, index = self._of(node.value), self._of(node.slice)
        if _is_one_of(whole, [os.environ]):
            self._report(hazards.of_callable(os.environ.get, None), node)
        elif _is_one_of(whole, (set, frozenset, list, tuple, dict)) and isinstance(index, _Known):
            assert isinstance(whole, _Known)
            return _Known(types.GenericAlias(whole.object, index.object))
        elif isinstance(whole, _Shuffled) or isinstance(node.slice, ast.Slice):
            return whole
        elif isinstance(whole, _Typed) and _origin(whole) in (list, dict):
            return _typed((None, *typing.get_args(whole.hint))[-1])
        return None

    def visit_Attribute(self, node: ast.Attribute) -> _Fact:
        return self._attribute(self._of(node.value), node.attr)

    def _attribute(self, owner: _Fact, name: str) -> _Fact:
        if isinstance(owner, _Known) and isinstance(owner.object, types.ModuleType):
            scope = vars(owner.object)
            return _Known(scope[name]) if name in scope else None
        if not isinstance(owner, _Known | _Typed):
            return None
        # Statically, so that reading runs none of the user's code.
        holder = owner.object if isinstance(owner, _Known) else _origin(owner)
        found = inspect.getattr_static(holder, name, None)
        on_class = isinstance(owner, _Known) and isinstance(holder, type)
        if isinstance(found, property) and not on_class:
            return self._tour.follow(found.fget, [owner], {}, self._depth)
        if inspect.isfunction(found) and not on_class:
            bound = isinstance(owner, _Known) and not hazards.is_users(found.__globals__)
            return _Known(getattr(holder, name)) if bound else _Method(found, owner)
        if (
            isinstance(owner, _Known)
            and inspect.isroutine(found)
            and callable(getattr(found, "__func__", found))
        ):
            return _Known(getattr(holder, name))
        if isinstance(owner, _Typed):
            return _typed(_hints(holder).get(name))
        return None if found is None or hasattr(type(found), "__get__") else _Known(found)

    def visit_Call(self, node: ast.Call) -> _Fact:
        owner = method = None
        if isinstance(node.func, ast.Attribute):
            owner, method = self._of(node.func.value), node.func.attr
            callee = self._attribute(owner, method)
        else:
            callee = self._of(node.func)
        args = [self._of(each) for each in node.args]
        kwargs = {each.arg or "**": self._of(each.value) for each in node.keywords}
        for each in (*args, *kwargs.values()):
            self._handed_over(each)
        if _origin(owner) is Context or method in _STARTS:
            return self._durable_call(method, args, kwargs)
        if method in _OPTIONS and callee is None:
            return owner
        if isinstance(callee, _Closure):
            return self._tour.follow(callee, args, kwargs, self._depth)
        if isinstance(callee, _Method):
            self._report(hazards.of_callable(callee.function, None), node)
            return self._tour.follow(callee.function, [callee.receiver, *args], kwargs, self._depth)
        if method is not None and (result := self._on_container(node, owner, method, args)):
            return result
        return self._call(node, callee.object, args, kwargs) if isinstance(callee, _Known) else None

    def _handed_over(self, fact: _Fact) -> None:
        """A function that is passed on will be called, most likely as a branch or a key."""
        if isinstance(fact, _Closure):
            self._tour.follow(fact, [], {}, self._depth)
        elif isinstance(fact, _Method):
            self._tour.follow(fact.function, [fact.receiver], {}, self._depth)
        elif _hint_of(fact) is types.FunctionType and isinstance(fact, _Known):
            self._tour.follow(fact.object, [], {}, self._depth)

    def _durable_call(
        self, method: str | None, args: list[_Fact], kwargs: dict[str, _Fact]
    ) -> _Fact:
        if shuffled := _shuffled([*args, *kwargs.values()]):
            self._depends_on_order(shuffled.where)
        first, second, *_ = (*(getattr(each, "object", None) for each in args), None, None)
        if isinstance(first, Function):
            fn = definition_of(first)
            if fn.role == "workflow":
                return self._tour.workflow(fn, args[1:], kwargs, self._depth)
            return _typed(_hints(inspect.unwrap(fn.plain)).get("return"))
        return _typed(second) if method in ("promise", "receive") else None

    def _on_container(self, node: ast.Call, owner: _Fact, method: str, args: list[_Fact]) -> _Fact:
        assert isinstance(node.func, ast.Attribute)
        target, given = node.func.value, next(iter(args), None)
        order = self._order_in(given, node)
        if method == "sort":
            self._assign(target, _Typed(list))
        elif method in ("append", "extend") and _origin(owner) in (list, deque):
            if where := self._in_loop or (order if method == "extend" else None):
                self._assign(target, _Shuffled(where))
        elif method in ("add", "update") and isinstance(owner, _Typed) and owner.hint is set:
            added = _set_of(given if method == "add" else _member_of(given))
            self._assign(target, added if _is_unordered(added) else owner)
        elif method in ("join", "fromkeys") and order:
            return _Shuffled(order) if method == "join" else _Unordered()
        elif method == "pop" and not args and _is_unordered(owner):
            return _Shuffled(self._where(node))
        elif method in _SAME_MEMBERS and _is_unordered(owner):
            return _Unordered()
        return None

    def _call(
        self, node: ast.Call, function: Any, args: list[_Fact], kwargs: dict[str, _Fact]
    ) -> _Fact:
        spread = "**" in kwargs or any(isinstance(each, ast.Starred) for each in node.args)
        count = None if spread else len(args) + len(kwargs)
        self._report(hazards.of_callable(function, count), node)
        if function is set or function is frozenset:
            return _set_of(_member_of(args[0])) if args else _Typed(set)
        if function is range:
            return _Typed(list[int])
        if function is sorted and args:
            return _Typed(list[_hint_of(_member_of(args[0]))])  # type: ignore[misc]
        if any(function is each for each in _KEEP_ORDER):
            where = next(filter(None, (self._order_in(each, node) for each in args)), None)
            return _Shuffled(where) if where else _typed(function if function is list else None)
        if isinstance(function, type):
            return self._construct(node, function, args, kwargs, spread)
        if inspect.ismethod(function):
            function, args = function.__func__, [_Known(function.__self__), *args]
        if not inspect.isfunction(function) and not hasattr(type(function), "cache_info"):
            return None
        return self._tour.follow(function, args, kwargs, self._depth)

    def _construct(
        self, node: ast.Call, cls: Any, args: list[_Fact], kwargs: dict[str, _Fact], spread: bool
    ) -> _Fact:
        made = _Typed(cls)
        if not hazards.is_users(vars(sys.modules.get(cls.__module__, builtins))):
            return made
        self._tour.follow(cls.__init__, [made, *args], kwargs, self._depth)
        for hook in ("__post_init__", "__attrs_post_init__", "model_post_init"):
            self._tour.follow(getattr(cls, hook, None), [made], {}, self._depth)
        for field, factory in hazards.default_factories(cls).items() if not spread else ():
            by_position = list(inspect.signature(cls).parameters)[: len(args)]
            if hazards.names_of_field(cls, field).isdisjoint([*kwargs, *by_position]):
                self._report(hazards.in_default_factories(cls).get(field), node)
                self._tour.follow(factory, [], {}, self._depth)
        return _shuffled([*args, *kwargs.values()]) or made


def _is_one_of(fact: _Fact, objects: Iterable[object]) -> bool:
    return isinstance(fact, _Known) and any(fact.object is each for each in objects)


def _typed(hint: Any) -> _Fact:
    while typing.get_origin(hint) in (typing.Annotated, typing.Union, types.UnionType):
        options = [each for each in typing.get_args(hint) if each is not type(None)]
        if typing.get_origin(hint) is not typing.Annotated and len(options) > 1:
            return None
        hint = options[0]
    return None if hint is None or hint is Any else _Typed(hint)


def _hint_of(fact: _Fact) -> Any:
    if isinstance(fact, _Known):
        return type(fact.object)
    return fact.hint if isinstance(fact, _Typed) else Any


def _origin(fact: _Fact) -> Any:
    return typing.get_origin(_hint_of(fact)) or _hint_of(fact)


def _member_of(fact: _Fact) -> _Fact:
    if isinstance(fact, _Known) and type(fact.object) in (list, tuple, set, frozenset):
        kinds = {type(each) for each in fact.object}
        return _Typed(kinds.pop()) if len(kinds) == 1 else None
    if isinstance(fact, _Typed):
        return _typed((*typing.get_args(fact.hint), None)[0])
    return None


def _is_stable(hint: Any) -> bool:
    if typing.get_origin(hint) is tuple:
        return all(each is ... or _is_stable(each) for each in typing.get_args(hint))
    hint = getattr(hint, "__supertype__", hint)
    return isinstance(hint, type) and issubclass(hint, _STABLE)


def _set_of(member: _Fact) -> _Fact:
    hint = _hint_of(member)
    return _Typed(set[hint]) if _is_stable(hint) else _Unordered()  # type: ignore[valid-type]


def _is_unordered(fact: _Fact) -> bool:
    if _origin(fact) not in (set, frozenset, abc.Set, abc.MutableSet):
        return isinstance(fact, _Unordered)
    if isinstance(fact, _Known):
        return len(fact.object) > 1 and not all(isinstance(each, _STABLE) for each in fact.object)
    return bool(typing.get_args(_hint_of(fact))) and not _is_stable(_hint_of(_member_of(fact)))


def _shuffled(facts: Iterable[_Fact]) -> _Shuffled | None:
    return next((each for each in list(facts) if isinstance(each, _Shuffled)), None)


def _summary(fact: _Fact) -> object:
    """Equal for facts that are alike."""
    if isinstance(fact, _Known):
        return type(fact.object) if isinstance(fact.object, str | int | float) else id(fact.object)
    if isinstance(fact, _Shuffled):
        return fact.where
    return repr(fact.hint) if isinstance(fact, _Typed) else type(fact)


def _hints(annotated: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(annotated)
    except Exception:  # Such as a name that only a type checker imports.
        return {}


def _parameters(node: _Def) -> list[ast.arg]:
    return [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]


def _source_of(function: types.FunctionType) -> _Def | None:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    found = _definitions(text).get((code.co_firstlineno, code.co_name), [])
    return found[0] if len(found) == 1 else None


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[int, str], list[_Def]]:
    """A file's functions, by their first line and their name."""
    found: dict[tuple[int, str], list[_Def]] = {}
    try:
        tree = ast.parse(text)
    except SyntaxError:  # It has been edited since it was imported.
        return {}
    for node in ast.walk(tree):
        if isinstance(node, _Def):
            first = (*getattr(node, "decorator_list", ()), node)[0]
            found.setdefault((first.lineno, getattr(node, "name", "<lambda>")), []).append(node)
    return found
