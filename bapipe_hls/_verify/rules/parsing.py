"""Parses the `__SYNTHESIS__` branch of a kernel's sources.

No header of this machine is read: templates/stand_ins has the few that a kernel may include. So
the result is the same everywhere, and no compiler has to be installed.
"""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path

from clang.cindex import Cursor, CursorKind, Diagnostic, Index, SourceLocation, TranslationUnit

from bapipe_hls._verify.rules.markers import PRELUDE, Marked, mark
from bapipe_hls._verify.rules.reader import LIBRARY, Reader
from bapipe_hls._verify.rules.tree import Function, Place, Violation

_FLAGS = (
    *("-x", "c++", "-std=c++14", "--target=x86_64-linux-gnu", "-D__SYNTHESIS__", "-nostdinc"),
    *("-Wno-everything", "-Werror=unknown-pragmas", "-Werror=vla", "-ferror-limit=0"),
)


def parse(
    files: Mapping[str, bytes], source: str, top: str
) -> tuple[Function | None, list[Violation]]:
    """The function is None if the sources do not compile."""
    marked = {name: mark(content) for name, content in (_stand_ins() | dict(files)).items()}
    with tempfile.TemporaryDirectory() as folder:
        for name, file in marked.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(file.text)
        library = Path(folder, LIBRARY)
        flags = [*_FLAGS, "-isystem", str(library), "-include", str(library / "prelude.h")]
        unit = Index.create().parse(str(Path(folder, source)), flags)

    def place_of(location: SourceLocation) -> Place:
        name = os.path.relpath(location.file.name, folder) if location.file else source
        return Place(name, location.line)

    included = {source, *(os.path.relpath(i.include.name, folder) for i in unit.get_includes())}
    found = [
        Violation(Place(name, line), "pragma", text)
        for name in included & marked.keys()
        for line, text in marked[name].misspelt.items()
    ]
    errors = [
        _explain(place_of(diagnostic.location), diagnostic, marked)
        for diagnostic in unit.diagnostics
        if diagnostic.severity >= Diagnostic.Error
    ]
    if errors:
        return None, found + errors
    definition = next((c for c in _definitions(unit) if c.spelling == top), None)
    if definition is None:
        return None, [*found, Violation(Place(source, 1), "compilation", f"{top} is not defined")]
    return Reader(place_of, marked).read(definition), found


def _stand_ins() -> dict[str, bytes]:
    folder = resources.files("bapipe_hls.templates") / "stand_ins"
    headers = {f"{LIBRARY}/{file.name}": file.read_bytes() for file in folder.iterdir()}
    return headers | {f"{LIBRARY}/prelude.h": PRELUDE.encode()}


def _explain(place: Place, diagnostic: Diagnostic, marked: Mapping[str, Marked]) -> Violation:
    if diagnostic.option == "-Wunknown-pragmas":
        return Violation(place, "pragma", 'an HLS pragma is a line that starts "#pragma HLS"')
    if place.file in marked and place.line in marked[place.file].pragmas:
        text = "it must stand in a function, and name what is in scope there"
        return Violation(place, "pragma", f"{text} ({diagnostic.spelling})")
    if header := re.match(r"'(.*)' file not found", diagnostic.spelling):
        allowed = ", ".join(sorted(Path(n).name for n in _stand_ins() if "prelude" not in n))
        text = f"{header[1]} is neither a file of the kernel nor one of {allowed}"
        return Violation(place, "language", text)
    return Violation(place, "compilation", diagnostic.spelling)


def _definitions(unit: TranslationUnit) -> Iterator[Cursor]:
    for outer in unit.cursor.get_children():
        for cursor in outer.get_children() if outer.kind == CursorKind.LINKAGE_SPEC else [outer]:
            if cursor.kind == CursorKind.FUNCTION_DECL and cursor.is_definition():
                yield cursor
