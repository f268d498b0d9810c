"""The form of a union. The order in which its members are written makes no difference."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from ..data import ESCAPES, TAG, kind_of, tag_of, tagged, untagged
from .form import JSON_KINDS, Form, Mismatch, Unstorable, Walk, actual, all_parts, brief
from .records import Fields, Record, short_name
from .scalars import FLOAT, Text

# Recursive unions would otherwise retry every member at every level above a bad leaf.
_MAX_ATTEMPTS = 64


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
        part if isinstance(part, Fields) or not (part.classes or part.parts()) else part.classes
        for part in parts
    )


class Union(Form):
    def __init__(self, members: Sequence[Form], label: str | None = None) -> None:
        self._written = members
        self.label = label or " | ".join(member.label for member in members)

    def parts(self) -> Collection[Form]:
        return self._written

    def _flattened(self, visited: set[Form]) -> Iterator[Form]:
        for member in map(actual, self._written):
            if member not in visited:
                visited.add(member)
                yield from member._flattened(visited) if isinstance(member, Union) else [member]

    def link(self) -> None:
        """Build the tables, once recursive members are complete."""
        distinct = {_identity(member): member for member in self._flattened({self})}
        members = sorted(distinct.values(), key=_precedence)
        self.kinds = frozenset(kind for member in members for kind in member.kinds)
        self._tags = _distinct_tags(members, self.label)
        self._by_tag = {tag: member for member, tag in self._tags.items()}
        self._by_kind = {kind: [m for m in members if kind in m.kinds] for kind in JSON_KINDS}
        self._open = [member for member in members if not member.classes]
        self._by_class = {
            cls: [m for m in members if cls in m.classes] + self._open
            for member in members
            for cls in member.classes
        }
        if FLOAT in members:
            self._by_kind[int].append(FLOAT)
            self._by_class.setdefault(int, list(self._open)).append(FLOAT)
        # Where one member alone has a kind, its own loader may be more generous than its kinds.
        self._lenient = [m for m in members if m.classes != (type(None),)]

    def resembles(self, data: Any) -> bool:
        return tag_of(data) is not None or bool(self._by_kind[type(data)])

    def dump(self, value: Any, walk: Walk) -> Any:
        depth, room = walk.depth, walk.room
        failures: list[Mismatch] = []
        members = self._by_class.get(type(value), self._open)
        # Without this, each level of a recursive union would double the retries below it.
        seen = walk.seen.get((id(value), self)) if len(members) > 1 else None
        if seen is not None and seen[2] >= depth:
            walk.charge(seen[3])
            return seen[4]
        for member in members:
            try:
                data = member.dump(value, walk)
            except Mismatch as mismatch:
                walk.depth, walk.room = depth, room
                _note(failures, mismatch)
                continue
            if not self._is_evident(member, data):
                data = tagged(self._tags[member], data)
            if failures and depth:
                walk.seen[id(value), self] = (value, self, depth, room - walk.room, data)
            return data
        raise self._best(failures, value)

    def _is_evident(self, member: Form, data: Any) -> bool:
        """Whether data would come back through this member without a tag."""
        kind = type(data)
        if kind is dict and TAG in data:
            if tag_of(data) not in ESCAPES:
                return False
            kind = kind_of(data)
        rivals = self._by_kind[kind]
        if len(rivals) == 1:
            return rivals[0] is member
        if isinstance(member, Fields) or not member.classes:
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
        if tag is None or tag in ESCAPES:
            members = self._by_kind[kind_of(data)]
            if len(members) == 1:
                return members[0].load(data)
            if not members and len(self._lenient) == 1:
                members = self._lenient
        elif tag in self._by_tag:
            return self._by_tag[tag].load(untagged(data))
        else:
            members = [m for m in self._tags if short_name(m.label) == short_name(tag)]
            if members:
                data = untagged(data)
            else:
                members = [m for m in self._by_kind[dict] if not isinstance(m, Record)]
            if not members:
                raise Mismatch(f"expected {self.label}, got a value of class {brief(tag)}")
        failures: list[Mismatch] = []
        for member in self._narrowed(members, data):
            try:
                return member.load(data)
            except Mismatch as mismatch:
                _note(failures, mismatch)
        raise self._best(failures, data)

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
            tags = [self._tags[record] for record in likely]
            raise Mismatch(
                f'the object could be {" or ".join(tags)}; say which with "{TAG}": "{tags[0]}"'
            )
        if not likely and type(data) is dict:
            # Only to explain what is wrong, unless a field's loader is generous.
            likely = [record for record in records if record.has_keys_of(data)]
            likely = likely if len(likely) == 1 else []
        yield from likely
        yield from (member for member in others if not member.classes)

    def _best(self, failures: list[Mismatch], found: Any) -> Mismatch:
        deepest = max(failures, key=lambda failure: len(failure.steps), default=None)
        if deepest is None or (len(failures) > 1 and not deepest.steps):
            deepest = self.unexpected(found)
        elif not deepest.steps and type(found) not in (list, dict) and deepest.__cause__ is None:
            deepest.problem += f" (declared as {self.label})"
        deepest.attempts = sum(failure.attempts for failure in failures) or 1
        return deepest


def _note(failures: list[Mismatch], mismatch: Mismatch) -> None:
    if mismatch.attempts > _MAX_ATTEMPTS:
        raise mismatch
    failures.append(mismatch)


def _distinct_tags(members: list[Form], label: str) -> dict[Form, str]:
    """The shortest tag for each member: its name, else with arguments, else with its module."""
    names = Counter(short_name(member.label) for member in members)
    labels = Counter(member.label for member in members)
    tags = {}
    for member in members:
        if names[short_name(member.label)] == 1:
            tags[member] = short_name(member.label)
        elif labels[member.label] == 1 or not member.classes:
            tags[member] = member.label
        else:
            tags[member] = f"{member.classes[0].__module__}.{member.label}"
    if len(set(tags.values())) < len(tags):
        raise Unstorable(f"two members of {label} have the same name; rename one")
    return tags
