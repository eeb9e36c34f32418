"""Numbers, counts and users' names as short pieces of text."""

from __future__ import annotations

from collections.abc import Sequence

_MOST_LISTED = 5


def shortened(text: str, width: int) -> str:
    """Return `text` on one line of at most `width` characters, without its middle if need be."""
    if not text.isprintable():
        text = "".join(map(_printable, text))
    if len(text) <= width:
        return text
    half = (width - 1) // 2
    return f"{text[:half]}…{text[-half:]}"


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return repr(character)[1:-1]


def counted(count: int, noun: str) -> str:
    """Return a phrase such as "1 tensor" or "1,200 tensors"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def listed(items: Sequence[object], most: int = _MOST_LISTED) -> str:
    """Return a phrase such as "3, 7" or "0, 1, 2, 3, 4 and 95 more"."""
    text = ", ".join(map(str, items[:most]))
    if len(items) > most:
        text += f" and {len(items) - most:,} more"
    return text


def numbered(noun: str, numbers: Sequence[int], most: int = _MOST_LISTED) -> str:
    """Return a phrase such as "client 3" or "clients 3, 7"."""
    if len(numbers) > 1:
        noun += "s"
    return f"{noun} {listed(numbers, most)}"


def number(value: complex) -> str:
    """Return a whole number in full, and any other with three digits."""
    if isinstance(value, int):
        return str(value)
    return f"{value:.3g}"


def span(low: float, high: float) -> str:
    """Return a phrase such as "0.1 to 4", or one number if both ends read the same."""
    if number(low) == number(high):
        return number(low)
    return f"{number(low)} to {number(high)}"


def percent(share: float) -> str:
    """Return a share in whole per cent, which never rounds to none or all."""
    if 0 < share < 0.01:
        return "<1%"
    if 0.99 < share < 1:
        return ">99%"
    return f"{share:.0%}"
