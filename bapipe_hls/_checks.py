"""Checks of the names, counts and shapes that users give."""

import difflib
import numbers
from collections.abc import Iterable, Mapping

from bapipe_hls._errors import InputError


def check_choice(what: str, value: str, choices: Iterable[str]) -> None:
    known = list(choices)
    if value not in known:
        nearest = difflib.get_close_matches(str(value).lower(), known, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise InputError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(known)}.")


def check_count(what: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def checked_shapes(shapes: Mapping[str, Iterable[int]]) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(check_count(f"Each size of input {name!r}", size) for size in shape)
        for name, shape in shapes.items()
    }
