"""Making stored text safe and short enough for a terminal."""


def printable(text: str) -> str:
    """One line, with control characters spelled out so that a terminal doesn't obey them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
