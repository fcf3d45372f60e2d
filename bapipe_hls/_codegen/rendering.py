"""Access to the templates."""

import json
from functools import cache
from importlib import resources

import jinja2

Files = dict[str, bytes]  # by path within the project


def quoted(text: str) -> str:
    """A user's name for a comment or a README: in quotes, in ASCII, on one line, and inert."""
    escaped = json.dumps(text)
    for special in "?*`|<":  # trigraphs, comment marks, and Markdown
        escaped = escaped.replace(special, f"\\u{ord(special):04x}")
    return escaped


@cache
def _environment() -> jinja2.Environment:
    def source(name: str) -> str:
        return (resources.files("bapipe_hls.templates") / "project" / name).read_text("utf-8")

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(source),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quoted"] = quoted
    return environment


def render(template: str, **context: object) -> bytes:
    return _environment().get_template(f"{template}.j2").render(context).encode()


def library_files() -> Files:
    """The hand-written C++, which every project carries as it is."""
    root = resources.files("bapipe_hls.templates")
    return {
        f"{folder}/{file.name}": file.read_bytes()
        for folder in ("engine", "emulation")
        for file in sorted((root / folder).iterdir(), key=lambda file: file.name)
        if file.name.endswith((".hpp", ".cpp"))
    }
