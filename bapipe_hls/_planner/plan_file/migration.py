"""Brings the record of an older plan file up to today's version.

A plan of version 1 holds a whole copy of each board that was changed at all, as by `--memory` or by
a board file with a `base`. What such a copy only inherited is corrected, as it is in a plan that
names the built-in board. What the user gave stays: a table with any key of theirs has no `source`.
"""

from typing import Any

from bapipe_hls._cluster.board import Board
from bapipe_hls._cluster.catalogue import device_from, known_boards
from bapipe_hls._cluster.cluster_spec import kinds_in
from bapipe_hls._planner.plan_file.record import VERSION, PlanRecord

# Version 1 stored no clock for a built-in board. These are the rates that its builds asked for.
_FIRST_CLOCKS_MHZ = {
    **dict.fromkeys(("u50", "u55c", "u200", "u250", "u280", "vcu118", "vcu129"), 300),
    **dict.fromkeys(("zcu102", "zcu104", "kv260", "ultra96"), 200),
    "pynq-z2": 100,
}
# Each region's LUTs, DSPs and BRAM36, before the memory controllers were subtracted in full.
_FIRST_REGIONS = {
    "u50": ((351_000, 353_000), (2352, 2568), (552, 564)),
    "u55c": ((386_000, 364_000, 381_000), (2664, 2784, 2856), (600, 576, 600)),
    "u200": ((388_160, 205_440, 385_440), (2280, 1320, 2280), (720, 420, 720)),
    "u250": ((420_000, 205_000, 407_000, 424_000), (3032, 1536, 2994, 3072), (668, 384, 660, 672)),
    "u280": ((400_800, 382_080, 380_640), (2736, 2880, 2880), (600, 576, 576)),
    "vcu118": ((360_824,) * 3, (2280,) * 3, (620,) * 3),
    "vcu129": ((398_744,) * 4, (3072,) * 4, (572,) * 4),
}
_FIRST_U50_PART = "xcu50-fsvh2104-2L-e"
_FIRST_POOL, _ASSUMED_POOL = (2**27,), "The CMA pool is assumed"


def migrated(record: PlanRecord) -> PlanRecord:
    if record.version > 1:  # versions 3 to 5 only added keys
        return record
    own = list(map(device_from, record.devices))
    built_in = kinds_in(record.cluster) - {device.name for device in own}
    changes = {
        "version": VERSION,
        "clock_mhz": {name: mhz for name, mhz in _FIRST_CLOCKS_MHZ.items() if name in built_in},
        "devices": [
            x.model_dump() | (_corrections(x) if isinstance(x, Board) else {}) for x in own
        ],
    }
    return record.model_copy(update=changes)


def _corrections(board: Board) -> dict[str, Any]:
    known, memory, changes = known_boards(), board.memory, dict[str, Any]()
    own = board.regions
    for name, first in _FIRST_REGIONS.items():
        today = known[name].regions
        if own.source and (own.lut, own.dsp, own.bram36, own.uram) == (*first, today.uram):
            changes["regions"] = today.model_dump()
    if (board.part, board.platform) == (_FIRST_U50_PART, known["u50"].platform):
        changes["part"] = known["u50"].part
    for base in (known["zcu104"], known["kv260"]):
        is_inherited = memory.region_bytes == _FIRST_POOL and _ASSUMED_POOL in memory.source
        if board.board_part == base.board_part and is_inherited:
            pool = base.memory.model_dump(include={"region_bytes", "ports", "source"})
            changes["memory"] = memory.model_dump() | pool
    return changes
