"""One string of bytes as pieces of another, for values that mostly repeat an earlier one."""

import msgspec

# Bytes to insert, or the start and length of a run to copy from the base.
_Piece = bytes | tuple[int, int]

_PROBE_BYTES = 48
# Searches of the base are limited, so that unrelated values cost little and time stays linear.
_FEWEST_SEARCHES = 8
_MOST_SEARCHES = 64
_BYTES_PER_SEARCH = 2048

_decode_pieces = msgspec.msgpack.Decoder(list[_Piece]).decode


def difference(base: bytes, new: bytes) -> bytes:
    """What `patch` needs to make ``new`` from ``base``."""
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
