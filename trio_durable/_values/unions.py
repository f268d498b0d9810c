"""The form of a union. The order in which its members are written makes no difference."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from . import tags
from .annotations import generic_origin
from .form import JSON_KINDS, Form, Walk, actual, all_parts, as_builtin, once
from .records import Fields, Record, TypedKeys
from .refusals import MAX_DEPTH, Mismatch, Unstorable, brief
from .scalars import FLOAT, Text, Verbatim
from .tags import TAG, tag_of, tagged


def _precedence(form: Form) -> tuple[int, bool, str]:
    """Who gets untagged data first: JSON's own types, then the choosier of the rest."""
    if not form.classes:
        rank = 4
    elif JSON_KINDS.issuperset(form.classes) and not isinstance(form, Fields):
        rank = 0
    elif isinstance(form, Text):
        rank = 3 if "Path" in form.label or "byte" in form.label else 2
    else:
        rank = 1
    # A float takes an int too, so list[int] must be asked before list[float].
    return rank, FLOAT in all_parts(form), form.label


def _identity(form: Form) -> tuple[str, frozenset[object]]:
    """Equal for two spellings of one type, such as the lists in ``list[int] | Sequence[int]``."""
    parts = all_parts(form)
    return form.label, frozenset(
        part if isinstance(part, Fields) or not (part.classes or part.parts) else part.classes
        for part in parts
    )


class Union(Form):
    def __init__(self, members: Sequence[Form], label: str | None, left_out: list[str]) -> None:
        super().__init__(label or " | ".join(member.label for member in members), parts=members)
        #: Why each member that can't be stored can't. Only its values are refused.
        self.left_out = left_out

    def flattened(self, visited: set[Form]) -> Iterator[Form]:
        for member in map(actual, self.parts):
            if member not in visited:
                visited.add(member)
                yield from member.flattened(visited) if isinstance(member, Union) else [member]

    def link(self) -> None:
        """Build the tables, once recursive members are complete."""
        distinct = {_identity(member): member for member in self.flattened({self})}
        self.members = members = sorted(distinct.values(), key=_precedence)
        self.kinds = frozenset(kind for member in members for kind in member.kinds)
        self._tags = _distinct_tags(members, self.label)
        self._by_tag = {tag: member for member, tag in self._tags.items()}
        self._by_kind = {kind: [m for m in members if kind in m.kinds] for kind in JSON_KINDS}
        self._open = [member for member in members if not member.classes]
        classes = {cls for member in members for cls in member.classes}
        self._by_class = {
            cls: [m for m in members if cls in m.classes] + self._open for cls in classes
        }
        self._by_origin = {
            origin: [m for m in members if origin in map(generic_origin, m.classes)] + self._open
            for origin in map(generic_origin, classes)
        }
        if FLOAT in members:
            self._by_kind[int].append(FLOAT)
            self._by_class.setdefault(int, list(self._open)).append(FLOAT)
        # The X of "X | None" may read more kinds of data than it writes, so it is always asked.
        others = [m for m in members if m.kinds - {type(None)}]
        self._generous = others if len(others) == 1 else []

    def resembles(self, data: Any) -> bool:
        return tag_of(data) is not None or bool(self._by_kind[type(data)])

    def named(self, tag: str | None) -> list[Form]:
        name = tags.short_name(tag or "")
        return [member for member in self.members if tags.short_name(member.label) == name]

    def inline(self) -> Collection[type]:
        """The members that come first for their class and their data, and so need no tag."""
        own = (member for member in self.members if isinstance(member, Verbatim))
        return [m.cls for m in own if self._by_class[m.cls][0] is self._by_kind[m.cls][0] is m]

    def dump(self, value: Any, walk: Walk) -> Any:
        depth, room = walk.depth, walk.room
        failures: list[Mismatch] = []
        cls = type(value)
        members = self._by_class.get(cls) or self._by_origin.get(generic_origin(cls), self._open)
        is_choice = len(members) > 1
        # Remembering serves the same end here as `once` does in a load.
        if is_choice and (seen := walk.seen.get((id(value), self))) and seen[1] >= depth:
            if type(seen[3]) is Mismatch:
                raise seen[3].copy()
            walk.charge(seen[2])
            return seen[3]
        for member in _likely_first(members, value) if is_choice else members:
            try:
                data = member.dump(value, walk)
            except Mismatch as mismatch:
                walk.depth, walk.room = depth, room
                failures.append(mismatch)
                continue
            if not self._is_evident(member, data):
                data = tagged(self._tags[member], data)
            if is_choice and depth:
                walk.seen[id(value), self] = (value, depth, room - walk.room, data)
            return data
        if (builtin := as_builtin(value)) is not value:
            return self.dump(builtin, walk)
        refusal = self.best(failures, value)
        walk.seen[id(value), self] = (value, MAX_DEPTH, 0, refusal.copy())
        raise refusal

    def _is_evident(self, member: Form, data: Any) -> bool:
        """Whether data would come back through this member without a tag."""
        kind = type(data)
        if kind is dict and TAG in data:
            if tag_of(data) == tags.SECRET:
                return sum(each.is_secret for each in self.members) == 1 and member.is_secret
            if tag_of(data) not in ("", *tags.ESCAPES):
                return False
            kind = tags.kind_of(data)
        rivals = self._by_kind[kind]
        if len(rivals) == 1:
            return rivals[0] is member
        if isinstance(member, Fields) or not member.classes or tag_of(data) == tags.MEMBER:
            return False
        if type(data) in (list, dict):
            return rivals[0] is member
        for rival in rivals[: rivals.index(member)]:
            try:
                rival.load(data)
            except Mismatch:
                continue
            return False
        return True

    def load(self, data: Any) -> Any:
        tag = tag_of(data)
        if tag in self._by_tag:
            return self._by_tag[tag].load(tags.unnamed(data))
        members = self._by_kind[tags.kind_of(data)] if not tag or tag in tags.ESCAPES else []
        return members[0].load(data) if len(members) == 1 else self._load_first(data)

    @once
    def _load_first(self, data: Any) -> Any:
        if not (tag := tag_of(data)) or tag in tags.ESCAPES:
            members = self._by_kind[tags.kind_of(data)] or self._generous
            if tag == tags.MEMBER:
                members = [member for member in members if member.has_names] or members
        elif tag == tags.SECRET:
            if not (members := [member for member in self.members if member.is_secret]):
                return self.load_other(data)
        elif members := self.named(tag):
            data = tags.unnamed(data)
        elif not (members := [m for m in self._by_kind[dict] if not isinstance(m, Record)]):
            raise Mismatch(f"expected {self.label}, got a value of class {brief(tag)}")
        failures: list[Mismatch] = []
        for member in self._narrowed(members, data):
            try:
                return member.load(data)
            except Mismatch as mismatch:
                failures.append(mismatch)
        raise self.best(failures, data)

    def _narrowed(self, members: list[Form], data: Any) -> Iterable[Form]:
        """The members worth trying. Classes are never chosen between by luck."""
        if type(data) is dict and TAG not in data:
            # A look at the keys and literals saves loading a whole tree for the wrong member.
            members = sorted(members, key=lambda member: not member.resembles(data))
        records = [member for member in members if isinstance(member, Record)]
        if len(records) < 2:
            yield from members
            return
        others = [member for member in members if member not in records]
        yield from (member for member in others if member.classes)
        likely = [record for record in records if record.resembles(data)]
        if len(likely) > 1:
            raise ambiguous([self._tags[record] for record in likely])
        if not likely and type(data) is dict:
            # Only to explain what is wrong, unless a field's loader is generous.
            likely = [record for record in records if record.has_keys_of(data)]
            likely = likely if len(likely) == 1 else []
        yield from likely
        yield from (member for member in others if not member.classes)

    def best(self, failures: list[Mismatch], found: Any) -> Mismatch:
        """The refusal that says most: the one that got furthest into the value."""
        deepest = max(failures, key=lambda failure: len(failure.steps), default=None)
        if deepest is None or (len(failures) > 1 and not deepest.steps):
            deepest = self.unexpected(found)
        elif not deepest.steps and type(found) not in (list, dict) and deepest.__cause__ is None:
            deepest.problem += f" (declared as {self.label})"
        if not failures and type(found) not in JSON_KINDS:
            inner = (part for part in map(actual, self.parts) if isinstance(part, Union))
            reasons = [reason for union in (self, *inner) for reason in union.left_out]
            deepest.problem += f"; of the other members, {reasons[0]}" if reasons else ""
        return deepest


def ambiguous(names: Sequence[str]) -> Mismatch:
    remedy = f'say which with "{TAG}": "{names[0]}"'
    return Mismatch(f"the object could be {' or '.join(names)}; {remedy}")


def _likely_first(members: list[Form], value: Any) -> Iterator[Form]:
    """The members in order, but with TypedDicts that have other keys left to explain a refusal."""
    unlikely = []
    for member in members:
        if isinstance(member, TypedKeys) and not member.has_keys_of(value):
            unlikely.append(member)
        else:
            yield member
    yield from unlikely


def _distinct_tags(members: list[Form], label: str) -> dict[Form, str]:
    """The shortest tag for each member: its name, else with arguments, else with its module."""
    names = Counter(tags.short_name(member.label) for member in members)
    labels = Counter(member.label for member in members)
    found = {}
    for member in members:
        if names[tags.short_name(member.label)] == 1:
            found[member] = tags.short_name(member.label)
        elif labels[member.label] == 1 or not member.classes:
            found[member] = member.label
        else:
            found[member] = f"{member.classes[0].__module__}.{member.label}"
    if len(set(found.values())) < len(found):
        raise Unstorable(f"two members of {label} have the same name; rename one")
    return found
