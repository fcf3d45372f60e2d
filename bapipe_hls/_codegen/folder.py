"""Writes a project into a folder, and never over a file that the user wrote or edited."""

import hashlib
from pathlib import Path

from bapipe_hls._codegen.sources import Files
from bapipe_hls._errors import InputError
from bapipe_hls._files import BINARY_LIMIT, check_output, read_bytes, write_atomically
from bapipe_host.manifest import ManifestError, parse_manifest

MANIFEST = "manifest.json"


def write_project(folder: Path, files: Files) -> None:
    for name in files:
        check_output(folder / name)
    ours = untouched(folder)
    in_the_way = [
        name
        for name, content in files.items()
        if name not in ours and (folder / name).exists() and _content(folder / name) != content
    ]
    if in_the_way:
        raise InputError(
            f"{folder} has files that were edited or that bapipe did not write: "
            f"{', '.join(in_the_way)}. Move them away, or generate into another folder."
        )
    for name, content in files.items():  # the manifest is last, so it vouches for a whole project
        write_atomically(folder / name, content)
    for name in ours - files.keys():
        stale = folder / name
        stale.unlink()
        if not any(stale.parent.iterdir()):
            stale.parent.rmdir()


def _content(path: Path) -> bytes:
    return read_bytes(path, "file", BINARY_LIMIT)


def untouched(folder: Path) -> set[str]:
    """The files that an earlier `generate` wrote there, and that are still as it left them."""
    try:
        content = _content(folder / MANIFEST)
        manifest = parse_manifest(content)
    except (InputError, ManifestError):
        return set()
    itself = {MANIFEST} if manifest.to_json().encode() == content else set()
    return itself | {
        name
        for name, digest in manifest.files.items()
        if (path := folder / name).resolve().is_relative_to(folder.resolve())
        and path.is_file()
        and hashlib.sha256(_content(path)).hexdigest() == digest
    }
