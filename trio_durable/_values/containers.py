"""Forms of lists, tuples, sets and mappings."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from .._errors import SerializationError
from . import tags
from .form import Form, Nested, Walk, actual
from .refusals import Mismatch, Unstorable, brief
from .scalars import STR
from .tags import CONTENT, TAG, bare, envelope, parse, tag_of, to_json


class Items(Nested):
    """A list, a deque, or a tuple of any length."""

    def __init__(self, cls: Any, item: Form) -> None:
        label = f"{cls.__name__}[{item.label}{', ...' if cls is tuple else ''}]"
        super().__init__(label, [cls], [list], [item])
        self.cls, self.item = cls, item

    def dump_contents(self, value: Any, walk: Walk) -> Any:
        if type(value) is not self.cls:
            raise self.unexpected(value)
        if self.cls is deque and value.maxlen is not None:
            raise Mismatch("a deque's maxlen can't be stored; pass a deque without one")
        walk.charge(2 * len(value))
        return self.item.dump_all(value, walk)

    def load(self, data: Any) -> Any:
        if type(data) is not list:
            raise self.unexpected(data)
        items = self.item.load_all(data)
        return items if self.cls is list else self.cls(items)


class Members(Items):
    """A set or frozenset, stored in an order that doesn't depend on hashes."""

    def dump_contents(self, value: Any, walk: Walk) -> Any:
        items = super().dump_contents(value, walk)
        if set(map(type, items)) in ({int}, {str}):
            return sorted(items)
        by_text = dict(zip(map(to_json, items), items, strict=True))
        if len(by_text) < len(items):
            raise Mismatch("two different members would be stored alike")
        items = [by_text[text] for text in sorted(by_text)]
        if not tags.has_members(items):
            return items
        # In the order of the bare values, so that it still equals data that has no names.
        if set(map(type, tags.by_value(items))) in ({int}, {str}):
            return sorted(items, key=tags.by_value)
        return sorted(items, key=lambda item: to_json(tags.by_value(item)))

    def load(self, data: Any) -> Any:
        try:
            return super().load(data)
        except TypeError as error:
            raise Mismatch(f"expected {self.label}, got an item with no hash: {error}") from None


class FixedTuple(Nested):
    """A tuple with a type for each position."""

    def __init__(self, items: Sequence[Form]) -> None:
        label = f"tuple[{', '.join(item.label for item in items) or '()'}]"
        super().__init__(label, [tuple], [list], items)

    def dump_contents(self, value: Any, walk: Walk) -> Any:
        walk.charge(2 * len(self.parts))
        return self._convert(value, walk)

    def load(self, data: Any) -> Any:
        return tuple(self._convert(data))

    def _convert(self, given: Any, walk: Walk | None = None) -> list[Any]:
        if type(given) is not (tuple if walk else list):
            raise self.unexpected(given)
        if len(given) != len(self.parts):
            raise Mismatch(f"expected {self.label}, got {len(given)} items")
        done: list[Any] = []
        try:
            for form, item in zip(self.parts, given, strict=True):
                done.append(form.dump(item, walk) if walk else form.load(item))
        except Mismatch as mismatch:
            mismatch.at_item(len(done))
            raise
        return done


def _at_key(mismatch: Mismatch, keys: list[Any]) -> Mismatch:
    """Name the key, in a refusal whose path begins with the item's position."""
    return mismatch.at_item(keys[int(mismatch.steps.pop()[1:-1])])


def _thawed(key: Any) -> Any:
    return [_thawed(part) for part in key] if type(key) is tuple else key


class Entries(Nested):
    """A dict or one of its standard subclasses: an object where the keys allow, else pairs."""

    def __init__(self, cls: Any, key: Form, item: Form) -> None:
        super().__init__(f"{cls.__name__}[{key.label}, {item.label}]", [cls], [dict], [key, item])
        self.cls, self.key, self.item = cls, key, item

    def dump_contents(self, value: Any, walk: Walk) -> Any:
        if type(value) is not self.cls:
            raise self.unexpected(value)
        walk.charge(4 * len(value))
        try:
            keys = self.key.dump_all(value, walk)
        except Mismatch as mismatch:
            raise Mismatch(f"a key doesn't fit: {mismatch.problem}") from mismatch.__cause__
        try:
            items = self.item.dump_all(value.values(), walk)
        except Mismatch as mismatch:
            raise _at_key(mismatch, keys)  # noqa: B904
        data = {}
        if (kinds := set(map(type, keys))) <= {str}:
            data = dict(zip(keys, items, strict=True))
        elif self.quotes_keys(kinds) and not (tags.has_members(keys) or tags.is_privileged(keys)):
            data = dict(zip(map(tags.key_text, keys), items, strict=True))
        if len(data) == len(keys) and TAG not in data:
            return data
        if len(set(map(to_json, keys))) < len(keys):
            raise Mismatch("two different keys would be stored alike")
        return envelope(tags.PAIRS, [[key, item] for key, item in zip(keys, items, strict=True)])

    def quotes_keys(self, kinds: set[type]) -> bool:
        """Whether a key's JSON text can stand for it, without being taken for a string."""
        return str not in actual(self.key).kinds

    def build(self, entries: dict[Any, Any]) -> Any:
        return entries if self.cls is dict else self.cls(entries)

    def load(self, data: Any, load_item: Callable[[Any], Any] | None = None) -> Any:
        load_key: Callable[[Any], Any] = self.key.load
        if (tag := tag_of(data)) == tags.PAIRS:
            pairs = data.get(CONTENT)
            if type(pairs) is not list or any(type(p) is not list or len(p) != 2 for p in pairs):
                raise Mismatch("expected a list of [key, value] pairs")
        elif tag in tags.ESCAPES or type(bare(data)) is not dict:
            raise self.unexpected(data)
        elif tag is not None:
            return self.load(bare(data), load_item)
        elif not {str}.issuperset(map(type, data)):
            # A hook was given pairs as a dict, and has passed it on to the converter.
            pairs = [(_thawed(key), item) for key, item in data.items()]
        elif self.key is STR and load_item is None:
            try:
                return self.build(dict(zip(data, self.item.load_all(data.values()), strict=True)))
            except Mismatch as mismatch:
                raise _at_key(mismatch, list(data))  # noqa: B904
        else:
            pairs, load_key = data.items(), self._load_text_key
        entries, load = {}, load_item or self.item.load
        for key, item in pairs:
            try:
                entries[load_key(key)] = load(item)
            except Mismatch as mismatch:
                mismatch.at_item(key)
                raise
            except TypeError as error:
                raise Mismatch(f"a key has no hash: {error}") from None
        if len(entries) < len(pairs):
            raise Mismatch("two of the keys mean the same")
        return self.build(entries)

    def _load_text_key(self, text: str) -> Any:
        """A key is its own data if that can be a string, and else its data's JSON."""
        if str in (kinds := actual(self.key).kinds):
            try:
                return self.key.load(text)
            except Mismatch:
                if kinds == {str}:
                    raise
        try:
            data = parse(text.encode())
        except SerializationError:
            raise Mismatch(f"expected a key of type {self.key.label}, got {brief(text)}") from None
        if type(data) in (list, dict) and tags.is_privileged(data):
            raise Mismatch(f"the reserved key {TAG!r} is misused in the key {brief(text)}")
        return self.key.load(data)


class DefaultEntries(Entries):
    """A defaultdict whose factory is the class of its values, the only one that can be known."""

    def __init__(self, cls: Any, key: Form, item: Form) -> None:
        super().__init__(cls, key, item)
        if len(item.classes) != 1:
            raise Unstorable(f"the factory of {self.label} can't be known; declare a dict")

    def dump_contents(self, value: Any, walk: Walk) -> Any:
        if type(value) is defaultdict and value.default_factory is not self.item.classes[0]:
            raise Mismatch(f"only {self.item.classes[0].__name__} can be stored as the factory")
        return super().dump_contents(value, walk)

    def build(self, entries: dict[Any, Any]) -> Any:
        return defaultdict(self.item.classes[0], entries)
