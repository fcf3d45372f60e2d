"""The agent for Zynq and Kria boards as one file: the modules of `bapipe_host` that it needs."""

import ast
from functools import cache
from importlib import resources

_PACKAGE = "bapipe_host"
_HEADING = '''\
#!/usr/bin/env python3
"""The agent of bapipe-hls for Zynq and Kria boards. It needs Python 3.10, NumPy and pynq.

`bapipe train --backend pynq` starts it, and talks to it over its standard input and output.
This file is generated.
"""
'''


@cache
def agent_source() -> bytes:
    modules: dict[str, str] = {}
    _add("agent", modules)
    parts = (f"\n\n# ---- {name} ----\n\n{text}" for name, text in modules.items())
    return (_HEADING + "".join(parts)).encode()


def _add(name: str, modules: dict[str, str]) -> None:
    """After the modules that it imports, and without those imports."""
    if name in modules:
        return
    text = resources.files(_PACKAGE).joinpath(f"{name}.py").read_text("utf-8")
    left_out: set[int | None] = set()
    for node in ast.parse(text).body:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith(f"{_PACKAGE}."):
            _add(str(node.module).removeprefix(f"{_PACKAGE}."), modules)
            left_out.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    lines = enumerate(text.splitlines(keepends=True), start=1)
    modules[name] = "".join(line for number, line in lines if number not in left_out)
