"""Rewrites each HLS pragma as a call, on the same line.

A C++ compiler skips pragmas that it does not know. As a call, a pragma has a place in the syntax
tree, and its names are looked up and its constants evaluated in each instance of a template.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from bapipe_hls._verify.rules.grammar import Pragma, SpellingError, Takes, parse_pragma

MARKER = "bapipe_pragma"
PRELUDE = f"template <class... Operands> constexpr void {MARKER}(const Operands&...);\n"

_STRING_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|(//[^\n]*|/\*.*?\*/)', re.DOTALL)
_PRAGMA = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+HLS\b((?:\\\n|.)*)", re.MULTILINE)


class Marked(NamedTuple):
    text: bytes
    pragmas: dict[int, Pragma]  # by line
    misspelt: dict[int, str]


@lru_cache(maxsize=64)  # all stages have the same engine
def mark(content: bytes) -> Marked:
    pragmas: dict[int, Pragma] = {}
    misspelt: dict[int, str] = {}
    if b"pragma" not in content:
        return Marked(content, pragmas, misspelt)

    def without_comment(match: re.Match[str]) -> str:
        return " " + _line_ends(match) if match[1] else match[0]

    def as_call(match: re.Match[str]) -> str:
        line = text.count("\n", 0, match.start()) + 1
        try:
            pragma = pragmas[line] = parse_pragma(match[1].replace("\\\n", " "))
        except SpellingError as error:
            misspelt[line] = str(error)
            return _line_ends(match)
        operands = ", ".join(
            f"{'+' * (takes is Takes.INTEGER)}({pragma.options[option]})"
            for option, takes in pragma.expressions.items()
        )
        return f"::{MARKER}({operands});{_line_ends(match)}"

    text = _STRING_OR_COMMENT.sub(without_comment, content.decode("latin-1").replace("\r\n", "\n"))
    return Marked(_PRAGMA.sub(as_call, text).encode("latin-1"), pragmas, misspelt)


def _line_ends(match: re.Match[str]) -> str:
    return "\n" * match[0].count("\n")
