"""The devices that bapipe-hls knows, each from its file in `boards/`, and users' own."""

import re
from collections.abc import Mapping
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any

from bapipe_hls._checks import check_choice
from bapipe_hls._cluster.board import Board, Device, Processor
from bapipe_hls._cluster.tables import checked, parse_toml
from bapipe_hls._errors import InputError, about


@cache
def _files() -> dict[str, Traversable]:
    files = sorted(resources.files("bapipe_hls.boards").iterdir(), key=lambda file: file.name)
    return {x.name.removesuffix(".toml"): x for x in files if x.name.endswith(".toml")}


@cache
def _built_in(name: str) -> Device:
    with about(_files()[name].name):
        return device_in_file(parse_toml(_files()[name].read_bytes()), name)


def known_devices() -> dict[str, Device]:
    return {name: _built_in(name) for name in _files()}


def known_boards() -> dict[str, Board]:
    return {name: x for name, x in known_devices().items() if isinstance(x, Board)}


def device_named(name: str, own: Mapping[str, Device]) -> Device:
    """One of `own`, or else a built-in device."""
    check_choice("board", name, {**_files(), **own})
    return own[name] if name in own else _built_in(name)


def device_in_file(data: Mapping[str, Any], stem: str) -> Device:
    """The device of a board file. Unless the file gives a `name`, it takes the file's own."""
    return device_from({"name": re.sub(r"^[^a-z]+|[^a-z0-9_.-]", "", stem.lower()), **data})


def device_from(data: Mapping[str, Any]) -> Device:
    """Checks a device's figures. With a `base`, it has that device's wherever it gives none."""
    given, data = set(data), dict(data)
    if (base := data.pop("base", None)) is not None:
        for key, value in device_named(str(base).strip().lower(), {}).model_dump().items():
            own = data.setdefault(key, value)
            if isinstance(value, dict) and isinstance(own, dict) and own is not value:
                data[key] = value | {"source": ""} | own
    if str(data.get("flow")).strip().lower() == "torch":
        return checked(Processor, data)
    board = checked(Board, data)
    if "chip" in given and "regions" not in given:
        _check_inherited_regions(board)
    return board


def _check_inherited_regions(board: Board) -> None:
    for kind in ("lut", "dsp", "bram36", "uram"):
        whole, usable = getattr(board.chip, kind), sum(getattr(board.regions, kind))
        if usable > whole:
            raise InputError(
                f"Its [chip] has {whole:,} {kind}, but plans go by [regions], where its base has "
                f"{usable:,}. Give [regions] too."
            )
