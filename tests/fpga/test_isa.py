"""The encoder, the decoder, the disassembler and the generated header agree."""

import subprocess
from dataclasses import fields, replace
from functools import partial
from typing import Annotated, get_origin

import numpy as np
import pytest
from torch import nn

from bapipe_hls._fpga import encoding, isa
from bapipe_hls._fpga.disassembler import disassemble
from bapipe_hls._fpga.encoding import Entry
from bapipe_hls._fpga.isa import Function, Instruction, Loop, Read, Space, Track, Unit
from bapipe_hls._fpga.isa_header import cpp_entry, cpp_header
from bapipe_hls._planner.plan import design_of
from support import models, sequences
from support.designs import forced_plan, sources_of

PLAIN_FIELDS = [x.name for x in fields(Instruction) if get_origin(x.type) is Annotated]
DUMP = r"""
#include <stdio.h>
#include "stage_0/program.hpp"
int main() {
  using namespace bapipe;
  for (int at = 0; at < kForms[0].first; at += 1 + kForms[kTable[at]].addresses) {
    const Form form = kForms[kTable[at]];
    printf("%d %d\n", kLength, form.length);
    for (int i = 0; i < form.length; ++i) {
      const int row = i < form.addresses ? at + 1 + i : form.first + i - form.addresses;
      printf("%d %d\n", kDictionary[kTable[row]].field, kDictionary[kTable[row]].value);
    }
  }
}
"""


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """One has bands, bf16 and dropout, and the other has lookups and scans."""
    folder = tmp_path_factory.mktemp("isa")
    layers = [models.Block(3, 6, 2), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.3)]
    cnn = models.export(nn.Sequential(*layers, nn.Linear(96, 5)), (3, 16, 16), folder / "c.onnx")
    inputs = sequences.copying_task(2)[0]
    gnmt = models.export(sequences.Gnmt(), inputs, folder / "g.onnx")
    return [forced_plan(cnn, 4, 2, precision="bfp16", band_values=500), forced_plan(gnmt, 4, 2)]


def instructions_of(plan):
    """Each as it was lowered, and as it was linked, in the order of the table."""
    (program,) = design_of(plan).programs
    for routine in program.layout.blocks:
        for phase in program.layout.phases(routine):
            for lowered in (program.instructions[task] for task in phase.tasks):
                yield lowered, isa.link(lowered, partial(program.chip.locate, routine))


def as_the_engine_sees(instruction):
    """Immediates are float32, and what is left out is zero."""
    operands = [x if isinstance(x, Read) else float(np.float32(x)) for x in instruction.operands]
    return replace(
        instruction,
        operands=[*operands, 0.0, 0.0, 0.0][:3],
        origins={track: instruction.origins.get(track, 0) for track in Track},
        limits={track: instruction.limits.get(track, 0) for track in Track},
        folds=1,
        turns=1,
        pairings=0,
        **{str(nest): list(x) for nest, x in zip(isa.Nest, instruction.nests, strict=True)},
    )


def test_decoding_gives_back_what_was_encoded(plans):
    pairs = [pair for plan in plans for pair in instructions_of(plan)]
    for lowered, linked in pairs:
        entries = encoding.encode(linked)
        (decoded,) = encoding.decode(entries)
        assert as_the_engine_sees(decoded) == as_the_engine_sees(linked)
        assert encoding.encode(decoded) == entries
        assert encoding.entry_count(lowered) == len(entries) - 1


@pytest.mark.parametrize("name", PLAIN_FIELDS)
def test_every_plain_field_is_encoded_and_declared(name):
    instruction = Instruction(**{name: 1, "unit": Unit.LOOKUP})
    entries = encoding.encode(instruction)
    assert encoding.decode(entries) == [replace(instruction, outer=[], sums=[], rows=[])]
    spelled = cpp_entry(entries[-1]).strip("{").split(",")[0]
    assert f"  {spelled} = {entries[-1].field}," in cpp_header()


def test_the_compiled_table_holds_what_the_encoder_gave(plans, tmp_path):
    """program.hpp spells its entries by name, so this holds the header's numbers to Python's."""
    for plan in plans:
        (sources,) = sources_of(plan)
        for name, content in (sources.files | {"dump.cpp": DUMP.encode()}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
        subprocess.run(["g++", "-std=c++14", "dump.cpp", "-o", "dump"], cwd=tmp_path, check=True)
        printed = subprocess.check_output(tmp_path / "dump", text=True)
        table = [Entry(*map(int, line.split())) for line in printed.splitlines()]
        expected = [as_the_engine_sees(linked) for _, linked in instructions_of(plan)]
        assert list(map(as_the_engine_sees, encoding.decode(table))) == expected


def test_the_disassembly_hides_no_entry(plans):
    """One instruction is tried for each field number, with that entry changed."""
    tables = (encoding.encode(linked) for plan in plans for _, linked in instructions_of(plan))
    places = {x.field: (table, i) for table in tables for i, x in enumerate(table) if i}
    for table, i in places.values():
        number, value = table[i]
        changed = [*table[:i], Entry(number, value - 1 if value else 1), *table[i + 1 :]]
        assert disassemble(changed) != disassemble(table), cpp_entry(table[i])


def test_the_text_of_an_instruction():
    def strides(**steps):
        return tuple(steps.get(str(track), 0) for track in Track)

    pooling = Instruction(
        unit=Unit.VECTOR,
        function=Function.MULTIPLY_ADD,
        by_max=True,
        idle_cycles=11,
        echo_offset=isa.BAND_BIT + isa.BF16_BIT - 40,
        operands=[Read(each_point=True, one_value=False, from_band=True), 0.5],
        spaces={Track.A: Space.BAND, Track.OUT: Space.STASH},
        origins={Track.A: -8, Track.OUT: 64, Track.EDGE0: -1},
        limits={Track.LANE: 7, Track.EDGE0: 4},
        sums=[Loop(3, strides(a=8, edge0=1))],
        rows=[Loop(5, strides(a=8, out=8, edge0=1)), Loop(2, strides(a=-40, out=40))],
        advances={(isa.Round.OUTER_BAND, Track.OUT): 80},
    )
    assert disassemble(encoding.encode(pooling)).splitlines() == [
        "vector multiply_add by_max idle_cycles=11",
        "  a          band[-8], words each point",
        "  b          = 0.5",
        "  out        stash[64]",
        "  lane       from 0, valid up to 7",
        "  edge0      from -1, valid up to 4",
        "  echo       bf16_band[24]",
        "  outer_band out+80",
        "  sums       x3     a+8 edge0+1",
        "  rows       x2     a-40 out+40",
        "  rows       x5     a+8 out+8 edge0+1",
    ]


def test_a_run_that_cuts_an_instruction_is_refused():
    table = encoding.encode(Instruction(unit=Unit.LOOKUP, pitch=8))
    for part in (table[1:], table[:-1]):
        with pytest.raises(ValueError, match="No whole instruction starts at entry 0"):
            encoding.decode(part)
