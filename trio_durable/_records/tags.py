"""What a tag may be."""

from collections.abc import Mapping

from .._checks import check_name
from .._errors import LimitExceeded

MAX_TAGS = 20


def check_tags(tags: object) -> dict[str, str]:
    """A copy of some tags that every store can hold. A value may be empty."""
    if not isinstance(tags, Mapping):
        raise TypeError(f"tags must map names to strings, got {type(tags).__name__}; pass a dict")
    check_tag_count(len(tags))
    return {
        check_name(name, "a tag's name"): (
            "" if isinstance(value, str) and not value else check_name(value, f"tag {name!r}")
        )
        for name, value in tags.items()
    }


def check_tag_count(count: int) -> None:
    """Raise `LimitExceeded` if one execution can't have this many tags."""
    if count > MAX_TAGS:
        raise LimitExceeded(
            f"an execution has at most {MAX_TAGS} tags, inherited ones included, and this makes "
            f"{count}; tag only what you search by"
        )
