"""The estimate of block RAM and URAM covers all that the generated sources declare."""

import re
from collections import Counter

import pytest
from torch import nn

from bapipe_hls._codegen.tables import encode_tables
from bapipe_hls._fpga.units.memories import bram18_blocks, table_blocks, uram_blocks
from bapipe_hls._planner.plan import design_of
from support import models
from support.designs import forced_plan, sources_of


def declared_blocks(text, lanes):
    """Of the arrays that a kernel binds to block RAM or URAM, and the buffers of its AXI port."""
    bits = {"Word": 32 * lanes, "PackedWord": 16 * (lanes + 1), "BandWord": 16 * lanes}
    blocks = Counter()
    for name, kind in re.findall(r"bind_storage variable=(\w+) type=ram_s2p impl=(\w+)", text):
        word = r"bapipe::(\w+)<Config::kLanes[^>]*>"
        pattern = rf"(?:{word} {name}|{name.capitalize()} = {word})\[(\d+)\]\[(\d+)\]"
        own, band, depth, banks = re.search(pattern, text).groups()
        copies = 2 if f"stream variable={name} type=pipo depth=2" in text else 1
        count = {"bram": bram18_blocks, "uram": uram_blocks}[kind]
        blocks[kind] += int(banks) * int(count(copies * int(depth), bits[own or band]))
    return blocks


def port_blocks(text, bits):
    """A buffer holds all the bursts that may be outstanding. The shallowest are registers."""
    depths = [
        int(re.search(rf"max_{way}_burst_length=(\d+)", text)[1])
        * int(re.search(rf"num_{way}_outstanding=(\d+)", text)[1])
        for way in ("read", "write")
    ]
    assert len(set(re.findall(r"m_axi .*bundle=(\w+)", text))) == 1
    return sum(int(bram18_blocks(depth, bits)) for depth in depths if depth > 2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "bfp16", "lanes": 16, "band_values": 40_000, "state_in_dram": True},
        {"lanes": 8, "band_values": 9000, "cluster": "u55c", "schedule": "1f1b-as"},
    ],
)
def test_the_blocks_that_the_sources_declare_are_those_of_the_estimate(options, tmp_path):
    module = nn.Sequential(models.Block(8, 16, 2), nn.Conv2d(16, 8, 3))
    model = models.export(module, (8, 64, 64), tmp_path / "m.onnx")
    plan = forced_plan(model, 4, 2, [3], loss="mse", **options)
    for sources, kernel in zip(sources_of(plan), design_of(plan).kernels, strict=True):
        shape, name = kernel.program.shape, sources.name
        text = sources.files[f"{name}/{name}.cpp"].decode()
        blocks = declared_blocks(text, shape.lanes)
        blocks["bram"] += port_blocks(text, 32 * shape.beat_lanes)
        if sources.receiver_source:
            blocks["bram"] += port_blocks(sources.files[sources.receiver_source].decode(), 512)
        rows = encode_tables(kernel.program)
        lengths = kernel.program.tables._replace(
            entries=sum(len(x) for phase in rows.phases for x in phase.instructions.values()),
            phases=len(rows.phases),
            bursts=max(len(rows.fetches), len(rows.spills)),
        )
        blocks["bram"] += int(table_blocks(lengths))
        assert (blocks["bram"], blocks["uram"]) == kernel.resources[2:]
