"""Storing a call's large arguments as a difference from an earlier call's.

Calls whose arguments resemble each other, such as the turns of a conversation, form a *series*.
Each is based on the one before it, except that every 16th is based on the one 16 before, every
256th on the one 256 before, and so on. So reading one call applies at most 15 differences for each
of those levels, and what is new is stored once for each level.

Only ``Called.base`` is part of the format. How bases are chosen may change.
"""

from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from .journal import Called, Entry, decode_entries

# Smaller arguments are stored whole, and never serve as a base.
LARGE = 2048

_FAN = 16
# Five levels are enough for the most calls that a journal can hold.
_LEVELS = 5
_MOST_SERIES = 16
_SERIES_TRIED = 3
_REMEMBERED_BYTES = 32 << 20
# A search costs more than it can save until a journal has this many bytes of large arguments.
_WORTHWHILE_BYTES = 48 << 10
# After this many misses in a row, only one call of a function in as many is tried.
_PAUSE = 16

# A call's position, and its whole arguments.
_Version = tuple[int, bytes]


# Bytes to insert, or the start and length of a run to copy from the base.
_Piece = bytes | tuple[int, int]

_PROBE_BYTES = 48
# Searches of the base are limited, so that unrelated values cost little and time stays linear.
_FEWEST_SEARCHES = 8
_MOST_SEARCHES = 64
_BYTES_PER_SEARCH = 2048

_decode_pieces = msgspec.msgpack.Decoder(list[_Piece]).decode


def difference(base: bytes, new: bytes) -> bytes:
    """``new`` as pieces of ``base``, for `patch`."""
    view = memoryview(new)
    pieces: list[_Piece] = []
    # The pieces cover new[:done], and the last one copied ended at base[expected].
    done = expected = at = 0
    stride = _PROBE_BYTES
    for _ in range(min(_FEWEST_SEARCHES + len(new) // _BYTES_PER_SEARCH, _MOST_SEARCHES)):
        probe = new[at : at + _PROBE_BYTES]
        if len(probe) < _PROBE_BYTES:
            break
        found = base.find(probe, expected)
        if found < 0:
            found = base.find(probe, 0, expected + _PROBE_BYTES)
        if found < 0:
            # Strides double. A match is then extended backwards over what they skipped.
            at, stride = at + stride, stride * 2
            continue
        behind = _common_end(base, found, view[done:at])
        ahead = _common_start(base, found, view[at:])
        if at - behind > done:
            pieces.append(new[done : at - behind])
        pieces.append((found - behind, behind + ahead))
        done = at = at + ahead
        expected, stride = found + ahead, _PROBE_BYTES
    end = _common_end(base, len(base), view[done:])
    pieces += [new[done : len(new) - end], (len(base) - end, end)]
    return msgspec.msgpack.encode(pieces)


def patch(base: bytes, difference: bytes) -> bytes:
    """The inverse of `difference`."""
    view = memoryview(base)
    return b"".join(
        piece if isinstance(piece, bytes) else view[piece[0] : piece[0] + piece[1]]
        for piece in _decode_pieces(difference)
    )


def _common_start(base: bytes, start: int, new: memoryview) -> int:
    """How many bytes at the start of ``new`` are the same as those from ``base[start]`` on."""
    low, high = 0, min(len(new), len(base) - start)
    while low < high:
        middle = (low + high + 1) // 2
        if base.startswith(new[low:middle], start + low):
            low = middle
        else:
            high = middle - 1
    return low


def _common_end(base: bytes, end: int, new: memoryview) -> int:
    """How many bytes at the end of ``new`` are the same as those before ``base[end]``."""
    low, high = 0, min(len(new), end)
    while low < high:
        middle = (low + high + 1) // 2
        if base.startswith(new[len(new) - middle : len(new) - low], end - middle):
            low = middle
        else:
            high = middle - 1
    return low


class Expander:
    """Makes stored calls whole. It remembers the latest few, so reading in order is cheap."""

    def __init__(self, stored_at: Callable[[int], Entry]) -> None:
        self._stored_at = stored_at
        self._recent: dict[int, bytes] = {}
        self._size = 0

    def expand(self, position: int, call: Called) -> Called:
        """The call that is stored at a position, as it was made."""
        if call.base is None:
            if len(call.arguments) >= LARGE:
                self._remember(position, call.arguments)
            return call
        differences = []
        at, link = position, call
        while (whole := self._recent.get(at)) is None and link.base is not None:
            differences.append(link.arguments)
            if not 0 <= link.base < at:
                raise msgspec.DecodeError(f"call {link.id} is based on a later one")
            at = link.base
            if at not in self._recent:
                if not isinstance(base := self._stored_at(at), Called):
                    raise msgspec.DecodeError(f"call {link.id} is based on what isn't a call")
                link = base
        arguments = link.arguments if whole is None else whole
        for each in reversed(differences):
            arguments = patch(arguments, each)
        self._remember(position, arguments)
        return replace(call, arguments=arguments, base=None)

    def _remember(self, position: int, arguments: bytes) -> None:
        recent = self._recent
        self._size += len(arguments) - len(recent.get(position, b""))
        recent[position] = arguments
        while len(recent) > 2 * _FAN or (self._size > _REMEMBERED_BYTES and len(recent) > 1):
            self._size -= len(recent.pop(next(iter(recent))))


class _Series:
    __slots__ = ("bases", "branch", "length", "name")

    def __init__(self, call: Called, version: _Version) -> None:
        # For each level, the latest version whose number is a multiple of 16 to that power.
        self.bases = [version] * _LEVELS
        self.length = 1
        self.name, self.branch = call.name, _branch_of(call)

    def next_level(self) -> int:
        level = 0
        while level < _LEVELS - 1 and self.length % _FAN ** (level + 1) == 0:
            level += 1
        return level

    def add(self, call: Called, version: _Version) -> None:
        levels = self.next_level() + 1
        self.bases[:levels] = [version] * levels
        self.length += 1
        self.name, self.branch = call.name, _branch_of(call)


def _branch_of(call: Called) -> str:
    return call.id.rpartition(".")[0]


class Deltas:
    """Reads one run's journal and then writes to it, so that a series goes on across runs."""

    __slots__ = ("_large_bytes", "_misses", "_series")

    def __init__(self) -> None:
        # The latest used comes first.
        self._series: list[_Series] = []
        # For each function, how many calls in a row have resembled nothing.
        self._misses: dict[str, int] = {}
        self._large_bytes = 0

    def replay(self, chunks: Iterable[bytes]) -> Iterator[Entry]:
        """The entries of a whole stored journal, as they were made."""
        large: dict[int, Called] = {}

        def stored_at(position: int) -> Called:
            if position not in large:
                raise msgspec.DecodeError(f"a call is based on entry {position}, which is no base")
            return large[position]

        expander = Expander(stored_at)
        position = 0
        for chunk in chunks:
            for entry in decode_entries(chunk):
                if type(entry) is Called and (
                    entry.base is not None or len(entry.arguments) >= LARGE
                ):
                    large[position] = entry
                    call = expander.expand(position, entry)
                    self._follow(position, call, entry.base)
                    yield call
                else:
                    yield entry
                position += 1

    def shrink(self, position: int, entries: list[Entry]) -> list[Entry]:
        """New entries, the first of which goes at ``position``, in the form to store."""
        stored = entries
        for index, entry in enumerate(entries):
            if type(entry) is Called and len(entry.arguments) >= LARGE:
                if stored is entries:
                    stored = entries.copy()
                stored[index] = call = self._smallest(entry)
                self._follow(position + index, entry, call.base)
        return stored

    def _smallest(self, call: Called) -> Called:
        if not self._series:
            return call
        misses = self._misses.get(call.name, 0)
        self._misses[call.name] = misses + 1
        if misses >= _PAUSE and misses % _PAUSE:
            return call
        branch = _branch_of(call)
        likeliest = sorted(self._series, key=lambda it: (it.branch != branch, it.name != call.name))
        best, size = call, len(call.arguments) * 3 // 4
        for series in likeliest[:_SERIES_TRIED]:
            position, base = series.bases[series.next_level()]
            if len(changes := difference(base, call.arguments)) < size:
                best, size = replace(call, arguments=changes, base=position), len(changes)
                self._misses[call.name] = 0
                if size * 8 < len(call.arguments):
                    break
        return best

    def _follow(self, position: int, call: Called, base: int | None) -> None:
        """Note a large call that is stored whole, or as a difference from the call at ``base``."""
        version = position, call.arguments
        self._large_bytes += len(call.arguments)
        if self._large_bytes < _WORTHWHILE_BYTES:
            return
        if base is None:
            self._series.insert(0, _Series(call, version))
        else:
            for index, series in enumerate(self._series):
                if series.bases[series.next_level()][0] == base:
                    series.add(call, version)
                    self._series.insert(0, self._series.pop(index))
                    break
        # Later series are taken to be about as large as this one.
        del self._series[min(_MOST_SERIES, 2 + _REMEMBERED_BYTES // (_LEVELS * len(version[1]))) :]
