"""Rewrites the table in docs/operators.md from the readers: python scripts/operators_page.py"""

import re
from collections.abc import Iterator
from pathlib import Path

from bapipe_hls._frontend.readers.registry import OPERATORS, Family

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
_HEADER = "| Kind | Operators |\n|---|---|\n"


def _rows() -> Iterator[str]:
    for family in Family:
        names = (name for name, operator in OPERATORS.items() if operator.family is family)
        yield f"| {family.value} | {', '.join(sorted(names, key=str.lower))} |\n"


def refreshed(page: str) -> str:
    table = _HEADER + "".join(_rows())
    page, count = re.subn(rf"{re.escape(_HEADER)}(\|.*\n)*", table, page)
    if count != 1:
        raise SystemExit(f"{PAGE} must have one table that starts with:\n{_HEADER}")
    return page


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
