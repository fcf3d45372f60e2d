"""The listings in docs/compiler.md are what its code prints. Run this file to rewrite them."""

import re
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

PAGE = Path(__file__).parents[2] / "docs" / "compiler.md"
CODE_AND_LISTING = re.compile(r"(```python\n(.*?)^```\n)(\n```text\n.*?^```\n)?", re.M | re.S)


def refreshed(page, variables):
    def run(match):
        with redirect_stdout(StringIO()) as printed:
            exec(compile(match[2], PAGE.name, "exec"), variables)
        return f"{match[1]}\n```text\n{printed.getvalue()}```\n" if printed.tell() else match[1]

    with TemporaryDirectory() as folder, chdir(folder):
        return CODE_AND_LISTING.sub(run, page)


def test_the_listings_and_the_table_of_passes_are_true():
    page, variables = PAGE.read_text(), {}
    assert refreshed(page, variables) == page, f"Run: python tests/fpga/{Path(__file__).name}"
    rows = re.findall(r"^\| `(\w+)` \| `([\w/.]+)` \| `(\w+)` \|", page, re.M)
    results = variables["results"]
    assert [(name, kind) for name, _, kind in rows] == [
        (name, type(result).__name__) for name, result in results.items()
    ]
    for name, file, _ in rows:
        assert f"def {name}(" in (PAGE.parents[1] / "bapipe_hls" / "_fpga" / file).read_text()


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(), {}))
