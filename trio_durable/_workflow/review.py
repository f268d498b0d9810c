"""Reading the source of workflows for mistakes, before they run.

It finds calls of the `hazards` on paths that no test takes, and code that depends on the order of a
set, which no one process can see. It follows names, annotations and calls of the user's own
functions, and knows nothing of any other value.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import os
import textwrap
import types
import typing
from collections import ChainMap, abc, deque
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import chain, repeat
from typing import Any, NamedTuple
from uuid import UUID

from .._functions.function import AnyFunction, Definition, Function, definition_of
from . import hazards
from .calls import Call
from .context import Context

_Def = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_DEEPEST_CALL = 20
# Their hashes are the same in every process, and so is the order of a set of them.
_STABLE = (int, float, Decimal, UUID)
_KEEP_ORDER = (list, tuple, deque, iter, next, enumerate, zip, map, filter, reversed, str, repr)
_SAME_MEMBERS = ("copy", "keys", "values", "items", "union", "intersection", "difference")
_OPTIONS = ("timeout", "retry", "priority", "target", "throttle", "spawn")
_STARTS = ("start_soon", "spawn", "push", "create_task", "gather")
_NOT_AWAITED = "workflow code at {} never awaits ctx.{}, so that does nothing; put await before it"
_BY_ORDER = (
    "workflow code at {} depends on the order of a set, which differs between processes, so a "
    "replay could mix its results up; use sorted(...)"
)


class _Fact(NamedTuple):
    """What is known of a value."""

    hint: Any = Any
    # The very object, if it is a module, a function or a constant.
    object: Any = None
    # The place where it took in the order of a set.
    shuffled_at: str | None = None

    @property
    def type(self) -> Any:
        return typing.get_origin(self.hint) or self.hint

    @property
    def member(self) -> "_Fact":
        return _instance_of((*typing.get_args(self.hint), Any)[0])

    @property
    def is_unordered(self) -> bool:
        """Such a set is a sound value, until its order is used."""
        is_set = self.type in (set, frozenset, abc.Set, abc.MutableSet)
        return is_set and not all(map(_is_stable, typing.get_args(self.hint)))


_NOTHING = _Fact()
# It also stands for a dict that was made from a set.
_UNORDERED = _Fact(set[str])


def review(functions: Iterable[AnyFunction], *, everything: bool = False) -> list[str]:
    """Where these workflows, and the code that they name, depend on the order of a set.

    With ``everything``, also where they make a call that would block them, or forget to await one.
    """
    found: dict[str, bool] = {}
    for fn in map(definition_of, functions):
        if fn.role == "workflow":
            found |= _findings(fn)
    return [reason for reason, is_order in found.items() if is_order or everything]


@functools.lru_cache(maxsize=256)
def _findings(fn: Definition) -> dict[str, bool]:
    reader = _SourceReader()
    reader.workflow(fn, [], {})
    return reader.found


class _NameScope(NamedTuple):
    """The function that is being read."""

    code: types.CodeType
    globals: abc.Mapping[str, Any]
    locals: dict[str, _Fact]
    results: list[_Fact]
    # The place of each enclosing loop over a set.
    loops: list[str]


class _SourceReader(ast.NodeVisitor):
    """Goes through a workflow, and all that it leads to. Visiting a node gives its `_Fact`."""

    def __init__(self) -> None:
        # Each reason, and whether it is about the order of a set.
        self.found: dict[str, bool] = {}
        self._on_asyncio = False
        self._results: dict[object, _Fact] = {}
        self._scopes: list[_NameScope] = []

    def workflow(self, fn: Definition, args: Sequence[_Fact], kwargs: dict[str, _Fact]) -> _Fact:
        hazards.adopt(fn.plain)
        outer, self._on_asyncio = self._on_asyncio, fn.loop == "asyncio"
        result = self._follow(fn.plain, [_Fact(Context), *args], kwargs)
        self._on_asyncio = outer
        return result

    def _follow(self, function: Any, args: Sequence[_Fact], kwargs: dict[str, _Fact]) -> _Fact:
        """Read a function if it is the user's, and give what is known of its result."""
        if not (inspect.isfunction(function) or hasattr(type(function), "cache_info")):
            return _NOTHING
        function = inspect.unwrap(function)
        hints = _hints(function)
        declared = _instance_of(hints.get("return", Any))
        if len(self._scopes) > _DEEPEST_CALL or (body := _body_of(function)) is None:
            return declared
        code = function.__code__
        given = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)) | kwargs
        key = function, *((name, repr(each.hint), each.shuffled_at) for name, each in given.items())
        if key not in self._results:
            self._results[key] = declared
            names = {
                name: _first([given.get(name, _NOTHING), _instance_of(hints.get(name, Any))])
                for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
            }
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # It has yet to be assigned.
                    names[name] = _known(cell.cell_contents)
            globals = ChainMap(function.__globals__, vars(builtins))
            self._scopes.append(_NameScope(code, globals, names, [], []))
            self._each(body)
            self._results[key] = _first([*self._scopes.pop().results, declared])
        return self._results[key]

    def _each(self, nodes: Iterable[ast.AST | None]) -> list[_Fact]:
        return [_NOTHING if node is None else self.visit(node) or _NOTHING for node in nodes]

    def _of(self, node: ast.AST | None) -> _Fact:
        return self._each([node])[0]

    def _where(self, node: ast.expr) -> str:
        code = self._scopes[-1].code
        return f"{code.co_filename}:{code.co_firstlineno + node.lineno - 1} (in {code.co_name})"

    def _report(self, hazard: hazards.Hazard | None, node: ast.expr) -> None:
        if hazard is not None and not (self._on_asyncio and hazard.is_asyncios):
            self.found[hazard.explain(self._where(node), None, self._on_asyncio)] = False

    def _in_order(self, fact: _Fact, node: ast.expr) -> _Fact:
        """What comes of going through a value."""
        return _Fact(list, None, self._where(node) if fact.is_unordered else fact.shuffled_at)

    def _assign(self, target: ast.expr, fact: _Fact) -> None:
        if isinstance(target, ast.Name):
            self._scopes[-1].locals[target.id] = fact
        elif isinstance(target, ast.Tuple):
            hints = typing.get_args(fact.hint) if fact.type is tuple else ()
            where = self._in_order(fact, target).shuffled_at
            for each, hint in zip(target.elts, chain(hints, repeat(Any)), strict=False):
                self._assign(each, _Fact(hint, None, where))
        else:
            self.visit(target)

    def generic_visit(self, node: ast.AST) -> _Fact:
        """Whatever is made of a shuffled value is shuffled."""
        return _shuffled(self._each(ast.iter_child_nodes(node)))

    # Statements.

    def visit_FunctionDef(self, node: _Def, args: Sequence[_Fact] = ()) -> None:
        """An inner function is read where it is defined, and again where it is called."""
        outer, name = self._scopes[-1], getattr(node, "name", "")
        if getattr(node, "decorator_list", None):  # Which may make a step of it.
            return
        names = outer.locals | {name: _NOTHING}
        for each, given in zip(node.args.args, chain(args, repeat(_NOTHING)), strict=False):
            names[each.arg] = _first([given, _instance_of(self._of(each.annotation).object)])
        self._scopes.append(outer._replace(locals=names, results=[]))
        self._each(node.body if isinstance(node.body, list) else [node.body])
        self._scopes.pop()
        outer.locals[name] = _Fact(outer.code, node)

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_Assign(self, node: ast.Assign) -> None:
        fact = self._of(node.value)
        for target in node.targets:
            self._assign(target, fact)
            fills = isinstance(target, ast.Subscript) and self._of(target.value).type is dict
            if fills and self._scopes[-1].loops:
                self._assign(typing.cast(ast.Subscript, target).value, _UNORDERED)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        declared = _instance_of(self._of(node.annotation).object)
        self._assign(node.target, _first([declared, self._of(node.value)]))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        before = self._scopes[-1].locals.get(getattr(node.target, "id", ""), _NOTHING)
        self._add(node.target, before, self._in_order(self._of(node.value), node.value))

    def _add(self, target: ast.expr, sequence: _Fact, added: _Fact) -> None:
        where = next(reversed(self._scopes[-1].loops), added.shuffled_at)
        if where and sequence.type in (str, list, tuple, deque):
            self._assign(target, _Fact(sequence.hint, None, where))

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(call := node.value)
        while isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            name, call = call.func.attr, call.func.value
            if name == "spawn" or name not in _OPTIONS:
                if _needs_await(name) and self._of(call).type is Context:
                    self.found[_NOT_AWAITED.format(self._where(node.value), name)] = False
                break

    def visit_Return(self, node: ast.Return) -> None:
        self._scopes[-1].results.append(self._of(node.value))

    def visit_If(self, node: ast.If | ast.IfExp) -> _Fact:
        test, paths = node.test, [node.body, node.orelse]
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test, paths = test.operand, paths[::-1]
        if isinstance(test, ast.Await) and _method_of(test.value) == "patched":
            paths.pop()  # The old path is kept for recorded history, which is not judged.
        self.visit(test)
        return _shuffled(self._each(ast.Module(x, []) if isinstance(x, list) else x for x in paths))

    visit_IfExp = visit_If

    def visit_With(self, node: ast.With) -> None:
        if not any(_method_of(item.context_expr) == "unchecked" for item in node.items):
            self.generic_visit(node)

    def _loop(self, loop: ast.For | ast.comprehension, body: Sequence[ast.AST]) -> str | None:
        """Begin a loop. If it uses its items in a set's order, say where that came in."""
        over = self._of(loop.iter)
        self._assign(loop.target, over.member)
        inside = [each for node in body for each in ast.walk(node)]
        variables = {each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)}
        where = self._in_order(over, loop.iter).shuffled_at
        if where is None or variables.isdisjoint(getattr(each, "id", None) for each in inside):
            return None
        for each in inside:
            if isinstance(each, ast.Await | ast.AsyncWith) or _method_of(each) in _STARTS:
                self.found[_BY_ORDER.format(where)] = True
            elif isinstance(each, ast.Yield):
                self._scopes[-1].results.append(_Fact(shuffled_at=where))
        return where

    def visit_For(self, node: ast.For) -> None:
        loops, where = self._scopes[-1].loops, self._loop(node, node.body)
        depth = len(loops)
        loops += [where] if where else []
        self._each([*node.body, *node.orelse])
        del loops[depth:]

    # Expressions.

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp) -> _Fact:
        parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        parts += [test for each in node.generators for test in each.ifs]
        where = next(filter(None, [self._loop(each, parts) for each in node.generators]), None)
        member = self._each(parts)[0]
        if isinstance(node, ast.DictComp):
            return _UNORDERED if where else _Fact(dict)
        if isinstance(node, ast.SetComp):
            return _container(set, [member])
        return _container(list, [member])._replace(shuffled_at=where or member.shuffled_at)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp  # type: ignore[assignment]

    def visit_Constant(self, node: ast.Constant) -> _Fact:
        return _known(node.value)

    def visit_Await(self, node: ast.Await) -> _Fact:
        return self._of(node.value)

    def visit_Compare(self, node: ast.Compare) -> None:
        self.generic_visit(node)  # Whether a list has an item doesn't depend on its order.

    def visit_Name(self, node: ast.Name) -> _Fact:
        scope = self._scopes[-1]
        if isinstance(node.ctx, ast.Store):
            scope.locals[node.id] = _NOTHING
        return scope.locals.get(node.id) or _known(scope.globals.get(node.id))

    def visit_Set(self, node: ast.Set) -> _Fact:
        members = self._each(node.elts)
        is_single = len(members) == 1 and not isinstance(node.elts[0], ast.Starred)
        return _container(set, [] if is_single else members)

    def visit_List(self, node: ast.List | ast.Tuple) -> _Fact:
        members = self._each(node.elts)
        kind = list if isinstance(node, ast.List) else tuple
        return _first([_container(kind, members), _shuffled(members)])

    visit_Tuple = visit_List

    def visit_Dict(self, node: ast.Dict) -> _Fact:
        return _first([_Fact(dict), self.generic_visit(node)])

    def visit_Starred(self, node: ast.Starred | ast.FormattedValue) -> _Fact:
        whole = self._of(node.value)
        return whole.member._replace(shuffled_at=self._in_order(whole, node).shuffled_at)

    visit_FormattedValue = visit_Starred

    def visit_BinOp(self, node: ast.BinOp) -> _Fact:
        left, right = sides = self._each([node.left, node.right])
        if "keys" in map(_method_of, [node.left, node.right]) or right.is_unordered:
            return _container(set, [left.member, right.member])
        return _first([_Fact(left.hint), _shuffled(sides)])

    def visit_Subscript(self, node: ast.Subscript) -> _Fact:
        whole, _ = self._each([node.value, node.slice])
        if whole.object is os.environ:
            self._report(hazards.of_callable(os.environ.get, None), node)
        elif whole.type is type:
            parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            hints = tuple(Any if each.object is None else each.object for each in self._each(parts))
            return _known(types.GenericAlias(whole.object, hints))
        elif whole.shuffled_at or isinstance(node.slice, ast.Slice):
            return whole
        elif whole.type in (list, dict):
            return _instance_of((Any, *typing.get_args(whole.hint))[-1])
        return _NOTHING

    def visit_Attribute(self, node: ast.Attribute) -> _Fact:
        return self._attribute(self._of(node.value), node.attr)

    def _attribute(self, owner: _Fact, name: str) -> _Fact:
        # Statically, so that reading runs none of the user's code.
        holder = owner.type if owner.object is None else owner.object
        found = inspect.getattr_static(holder, name, None)
        if isinstance(found, property):
            return self._follow(found.fget, [owner], {})
        if owner.object is None:
            method = inspect.isfunction(found)
            return _known(found) if method else _instance_of(_hints(holder).get(name, Any))
        is_method = isinstance(found, classmethod | staticmethod) or callable(found)
        return _known(getattr(holder, name) if is_method else found)

    def visit_Call(self, node: ast.Call) -> _Fact:
        owner, method = _NOTHING, _method_of(node)
        if isinstance(node.func, ast.Attribute):
            owner = self._of(node.func.value)
            function = self._attribute(owner, node.func.attr).object
        else:
            function = self._of(node.func).object
        args = self._each(node.args)
        kwargs = {each.arg or "**": self._of(each.value) for each in node.keywords}
        for each in (*args, *kwargs.values()):
            self._follow(each.object, [], {})  # It will be called, as a branch or a key.
        spread = "**" in kwargs or any(isinstance(each, ast.Starred) for each in node.args)
        count = None if spread else len(args) + len(kwargs)
        self._report(hazards.of_callable(function, count), node)
        if owner.type is Context or method in _STARTS:
            return self._durable_call(method, args, kwargs)
        if isinstance(function, _Def) and self._of(node.func).hint is self._scopes[-1].code:
            self.visit_FunctionDef(function, args)
        if method in _OPTIONS and function is None:
            return owner
        if any(function is each for each in _KEEP_ORDER):
            return _shuffled([self._in_order(each, node) for each in args])._replace(hint=function)
        if function is set or function is frozenset or function is sorted:
            return _container(list if function is sorted else set, [x.member for x in args])
        if function is range:
            return _Fact(list[int])
        if isinstance(function, type):
            return self._construct(node, function, args, kwargs, spread)
        if inspect.ismethod(function):
            args, function = [_known(function.__self__), *args], function.__func__
        elif isinstance(node.func, ast.Attribute) and not inspect.isfunction(function):
            return self._on_container(node.func, owner, (*args, _NOTHING)[0])
        elif method and owner.object is None:
            args = [owner, *args]
        return self._follow(function, args, kwargs)

    def _durable_call(
        self, method: str | None, args: list[_Fact], kwargs: dict[str, _Fact]
    ) -> _Fact:
        if where := _shuffled([*args, *kwargs.values()]).shuffled_at:
            self.found[_BY_ORDER.format(where)] = True
        first, second, *_ = *args, _NOTHING, _NOTHING
        if not isinstance(first.object, Function):
            return _instance_of(second.object if method in ("promise", "receive") else Any)
        fn = definition_of(first.object)
        if fn.role == "workflow":
            return self.workflow(fn, args[1:], kwargs)
        return _instance_of(_hints(inspect.unwrap(fn.plain)).get("return", Any))

    def _on_container(self, node: ast.Attribute, owner: _Fact, given: _Fact) -> _Fact:
        match node.attr:
            case "sort":
                self._assign(node.value, _Fact(owner.hint))
            case "append":
                self._add(node.value, owner, given)
            case "extend":
                self._add(node.value, owner, self._in_order(given, node))
            case "add" | "update" if owner.hint is set:
                member = given if node.attr == "add" else given.member
                self._assign(node.value, _container(set, [member]))
            case "join":
                return self._in_order(given, node)._replace(hint=str)
            case "pop" if given is _NOTHING:
                return self._in_order(owner, node)._replace(hint=Any)
            case name if name in _SAME_MEMBERS and owner.is_unordered:
                return owner
            case "keys" | "values" | "items" if owner.type is dict:
                key, value, *_ = *typing.get_args(owner.hint), Any, Any
                item = types.GenericAlias(tuple, (key, value))
                return _container(
                    list, [_Fact({"keys": key, "values": value}.get(node.attr, item))]
                )
        return _NOTHING

    def _construct(
        self, node: ast.Call, cls: Any, args: list[_Fact], kwargs: dict[str, _Fact], spread: bool
    ) -> _Fact:
        self._follow(cls.__init__, [_Fact(cls), *args], kwargs)
        for hook in ("__post_init__", "__attrs_post_init__", "model_post_init"):
            self._follow(getattr(cls, hook, None), [_Fact(cls)], {})
        for default in () if spread else hazards.defaults_of(cls):
            by_position = list(inspect.signature(cls).parameters)[: len(args)]
            if default.names.isdisjoint([*kwargs, *by_position]):
                self._report(default.hazard, node)
                self._follow(default.factory, [], {})
        return _shuffled([*args, *kwargs.values()])._replace(hint=cls)


def _needs_await(method: str) -> bool:
    """Whether this method of `Context` does nothing until it is awaited."""
    if inspect.iscoroutinefunction(function := getattr(Context, method, None)):
        return True
    given = typing.get_origin(_hints(function).get("return"))
    return isinstance(given, type) and issubclass(given, Call)


def _method_of(node: ast.AST) -> str | None:
    return getattr(node.func, "attr", None) if isinstance(node, ast.Call) else None


def _known(value: object) -> _Fact:
    if isinstance(value, set | frozenset | list | tuple) and len(value) > 1:
        kind = set if isinstance(value, set | frozenset) else list
        return _container(kind, [_Fact(each) for each in set(map(type, value))])
    return _NOTHING if value is None else _Fact(type(value), value)


def _instance_of(hint: Any) -> _Fact:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        options = [each for each in typing.get_args(hint) if each is not type(None)]
        hint = options[0] if len(options) == 1 else Any
    return _Fact(Any if hint is None else hint)


def _container(kind: type, members: Sequence[_Fact]) -> _Fact:
    hints = tuple(each.hint for each in members)
    return _Fact(types.GenericAlias(kind, hints) if hints else kind)


def _is_stable(hint: Any) -> bool:
    if typing.get_origin(hint) is tuple:
        return all(each is ... or _is_stable(each) for each in typing.get_args(hint))
    hint = getattr(hint, "__supertype__", hint)
    return isinstance(hint, type) and issubclass(hint, _STABLE)


def _shuffled(facts: Sequence[_Fact]) -> _Fact:
    return _Fact(shuffled_at=next((each.shuffled_at for each in facts if each.shuffled_at), None))


def _first(facts: Sequence[_Fact]) -> _Fact:
    """The first that has a type, shuffled if any of them is."""
    typed = next((each for each in facts if each.hint is not Any), _NOTHING)
    return typed._replace(shuffled_at=_shuffled(facts).shuffled_at)


def _hints(annotated: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(annotated)
    except Exception:  # Such as a name that only a type checker imports.
        return {}


@functools.lru_cache(maxsize=1024)
def _body_of(function: Any) -> Sequence[ast.AST] | None:
    """The statements of a function that the user wrote, with lines counted from its first."""
    if not (inspect.isfunction(function) and hazards.is_users(function.__globals__)):
        return None
    try:
        # Under an `if`, as a method's source is indented. That comes to be line 0.
        tree = ast.parse("if 1:\n" + textwrap.indent(inspect.getsource(function), " "))
    except (OSError, SyntaxError):  # It is generated, or a lambda amid a longer statement.
        return None
    nodes = list(ast.walk(ast.increment_lineno(tree, -1)))
    if function.__code__.co_name != "<lambda>":
        defs = (each for each in nodes if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef))
        return next((each.body for each in defs), None)
    lambdas = [each.body for each in nodes if isinstance(each, ast.Lambda)]
    return lambdas if len(lambdas) == 1 else None
