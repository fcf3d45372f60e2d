"""Packs a program's encoded instructions into the three tables that the engine fetches from.

Few entries differ, so they lie in a dictionary, and the table has only their numbers. Many
instructions differ only in their addresses, so the rest of their entries is a form that they share.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from bapipe_hls._fpga.encoding import NUMBERED, Entry
from bapipe_hls._fpga.isa import FormRow

_Key = TypeVar("_Key", bound=Hashable)
_ADDRESSES = {i for i, (x, _) in enumerate(NUMBERED) if x.name in ("origin", "echo_offset")}


class InstructionTable(Generic[_Key]):
    """The table holds each instruction in turn, and after them the entries of each form."""

    def __init__(self, encoded: Mapping[_Key, Sequence[Entry]]) -> None:
        self.dictionary = sorted({entry for entries in encoded.values() for entry in entries[1:]})
        numbers = {entry: number for number, entry in enumerate(self.dictionary)}
        forms: dict[tuple[int, tuple[int, ...]], int] = {}
        # For each instruction, its form's number and then its addresses; and their place.
        self.rows: dict[_Key, list[int]] = {}
        self.places: dict[_Key, range] = {}
        end = 0
        for key, (_, *entries) in encoded.items():
            own = [numbers[x] for x in entries if x.field in _ADDRESSES]
            shared = tuple(numbers[x] for x in entries if x.field not in _ADDRESSES)
            self.rows[key] = [forms.setdefault((len(own), shared), len(forms)), *own]
            self.places[key] = range(end, end := end + 1 + len(own))
        self.shared = [shared for _, shared in forms]
        self.forms: list[FormRow] = []
        for addresses, shared in forms:
            self.forms.append(FormRow(end, addresses, addresses + len(shared)))
            end += len(shared)
        self.length = end
