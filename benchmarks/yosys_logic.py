"""What Yosys makes of the engine's parts, beside what the estimate charges for them.

    python benchmarks/yosys_logic.py

It needs `yosys`. The Verilog in `yosys/` is written by hand after the C++, so this measures the
structure and not what Vitis generates. Yosys packs no adder or register into a DSP48E2; the
last line shows what packing saves on the 7 series, where it can. It fails if a charge is too low.
"""

import json
import math
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from bapipe_hls._fpga.units import parts
from bapipe_hls._fpga.units.parts import Cost

SOURCES = sorted(Path(__file__).with_name("yosys").glob("*.v"))
# The LUTs that each cell takes. Carry chains come with their slice.
LUTS = {f"LUT{n}": 1 for n in range(1, 7)} | {"INV": 1, "SRL16E": 1, "SRLC32E": 1}
LUTS |= {"RAM32M16": 8, "RAM64M8": 8, "RAM64X1D": 2, "RAM128X1D": 4, "RAM256X1D": 8}
DSPS, FLIP_FLOPS = {"DSP48E1", "DSP48E2"}, {"FDRE", "FDSE"}
KNOWN = {*LUTS, *DSPS, *FLIP_FLOPS, "CARRY4"}


class Part(NamedTuple):
    module: str
    parameters: dict[str, int]
    charged: Cost
    copies: int = 1  # of what is charged, in the module
    family: str = "xcup"


PARTS = [
    *(Part("block", {"L": lanes}, parts.INTEGER_MAC, lanes) for lanes in (4, 32)),
    Part("to_float", {}, parts.TO_FLOAT),
    Part("quantiser", {}, parts.QUANTISER),
    Part("rotator", {"N": 32}, parts.ROTATOR_BIT, 32),
    *(Part("transposer_bank", {"P": n}, cost) for n, cost in parts.TRANSPOSER_BANK.items()),
    *(Part("read_port", {"BANKS": n}, cost, n) for n, cost in parts.READ_LANE.items()),
    *(Part("write_port", {"BANKS": n}, cost, n) for n, cost in parts.WRITE_LANE.items()),
    Part("choice", {}, parts.CHOICE),
    Part("delay", {}, parts.DELAY),
    Part("cursor_track", {}, parts.CURSOR_TRACK),
    Part("lane_selects", {}, parts.LANE_SELECTS),
    Part("rounder", {}, parts.ROUNDER),
    Part("block", {"L": 32}, parts.INTEGER_MAC, 32, "xc7"),
]


def synthesised(part: Part) -> Cost:
    """For one copy, rounded up."""
    settings = "".join(f" -chparam {name} {value}" for name, value in part.parameters.items())
    script = (
        f"hierarchy -top {part.module}{settings}; "
        f"synth_xilinx -family {part.family} -flatten -noiopad -noclkbuf -nowidelut; "
        "tee -o stat.json stat -json"
    )
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["yosys", "-qq", "-p", script, *SOURCES], cwd=folder, check=True)
        cells = json.loads(Path(folder, "stat.json").read_text())["design"]["num_cells_by_type"]
    if unknown := cells.keys() - KNOWN:
        raise SystemExit(f"{part.module} has cells of unknown cost: {sorted(unknown)}")
    kinds = (dict.fromkeys(DSPS, 1), LUTS, dict.fromkeys(FLIP_FLOPS, 1))
    totals = (sum(kind.get(cell, 0) * count for cell, count in cells.items()) for kind in kinds)
    return Cost(*(math.ceil(total / part.copies) for total in totals))


if __name__ == "__main__":
    too_low = False
    for part in PARTS:
        found = synthesised(part)
        too_low |= any(a > b for a, b in zip(found, part.charged, strict=True))
        name = " ".join([part.module, *(f"{k}={v}" for k, v in part.parameters.items())])
        print(f"{name:22} {part.family:4} {found!s:30} charged {part.charged}", flush=True)
    raise SystemExit(too_low)
