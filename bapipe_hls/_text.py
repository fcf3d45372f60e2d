"""Phrases that many messages share."""

import signal
from collections.abc import Iterable

_MOST_LISTED = 8


def listed(names: Iterable[object]) -> str:
    """The first few names in quotes, and how many more there are."""
    items = [repr(name) for name in names]
    rest = f" and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + rest or "none"


def ending(status: int) -> str:
    """What became of a process. As in `subprocess`, a negative status is a signal."""
    if status >= 0:
        return f"ended with status {status}"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, which Linux sends when memory runs out"
    name = next((x.name for x in signal.Signals if x == -status), f"signal {-status}")
    return f"was ended by {name} ({signal.strsignal(-status)})"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{5 if 0 < seconds < 1e-4 else 3}f} ms"


def printable(text: str) -> str:
    """With escapes in place of control characters, and of those that turn text around."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"
