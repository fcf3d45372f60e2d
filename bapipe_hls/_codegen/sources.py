"""Renders the templates, and with them each kernel's C++: all that it takes to compile it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import jinja2

from bapipe_hls._codegen.build_file import receiver_kernel
from bapipe_hls._codegen.tables import encode_tables
from bapipe_hls._fpga import shape as latencies
from bapipe_hls._fpga.isa_header import cpp_entry, cpp_header, cpp_name, cpp_row
from bapipe_hls._fpga.stage import EACH_MICRO_BATCH, ON_REQUEST
from bapipe_hls._fpga.units.array import in_place_distance
from bapipe_hls._fpga.units.function_lanes import curve_table
from bapipe_hls._planner.fpga_model.design import FpgaDesign
from bapipe_hls._planner.fpga_model.ports import receiver_lanes
from bapipe_hls._schedules.actions import COMPUTE
from bapipe_host.manifest import KernelAction

Files = dict[str, bytes]  # by path within the project
_AFTER_THE_PASSES = ("report", "store_gradients", "load_gradients", "update", "store")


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
    environment.filters |= {
        "quoted": quoted,
        "cpp_entry": cpp_entry,
        "cpp_name": cpp_name,
        "cpp_row": cpp_row,
    }
    environment.globals["curve_table"] = curve_table
    return environment


def render(template: str, **context: object) -> bytes:
    return _environment().get_template(f"{template}.j2").render(context).encode()


def library_files() -> Files:
    """The C++ that is the same in every project."""
    root = resources.files("bapipe_hls.templates")
    return {"engine/isa.hpp": cpp_header().encode()} | {
        f"{folder}/{file.name}": file.read_bytes()
        for folder in ("engine", "emulation")
        for file in sorted((root / folder).iterdir(), key=lambda file: file.name)
        if file.name.endswith((".hpp", ".cpp"))
    }


def digest_of(files: Files) -> str:
    """Names a kernel's sources in the manifest, in its bitstream and in the emulator's cache."""
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(f"{name} {len(content)}\n".encode() + content)
    return digest.hexdigest()


@dataclass(frozen=True)
class KernelSources:
    name: str
    files: Files  # all that it takes to compile the kernel
    actions: list[KernelAction]
    array_macs: int

    @property
    def receiver_source(self) -> str | None:
        path = f"{self.name}/{receiver_kernel(self.name)}.cpp"
        return path if path in self.files else None


def kernel_sources(design: FpgaDesign) -> list[KernelSources]:
    library = library_files()
    return [_stage_sources(design, index, library) for index in range(len(design.stages))]


def _actions(design: FpgaDesign, index: int) -> list[KernelAction]:
    """The rows of a kernel's action table. A step's are in the order in which they run."""
    program, own = design.programs[index], design.placement.micro_batches_of(index)
    layout, positions = program.layout, {micro_batch: i for i, micro_batch in enumerate(own)}

    def row(kind: str, micro_batch: int = 0, run: int = 0, position: int = 0) -> KernelAction:
        routine = layout.routine_for(kind, run)
        lengths = layout.messages[routine].from_host.size, layout.messages[routine].to_host
        return KernelAction(kind, micro_batch, *lengths, program.cycles[routine], run, position)

    runs = design.placement.runs_of(index)
    passes = (x for x in design.action_lists[index] if x.kind in COMPUTE)
    # Each micro-batch of a prediction has an inbox of its own, if the stage has any.
    predictions = range(layout.inboxes if layout.has_inboxes else 1)
    return [
        *map(row, ("load", "clear")),
        *(row(x.kind.value, x.micro_batch, x.run, positions[x.micro_batch]) for x in passes),
        *map(row, _AFTER_THE_PASSES),
        *(
            row("store_shared", run=x)
            for x in runs
            if layout.routine_for("store_shared", x) in program.cycles
        ),
        *map(row, (*layout.routines_of(["load_shared"]), *ON_REQUEST)),
        *(row("predict", i, run.number, i) for run in layout.runs for i in predictions),
    ]


def _stage_sources(design: FpgaDesign, index: int, library: Files) -> KernelSources:
    context, shape = stage_context(design, index), design.stages[index].shape
    files = library | stage_files(context)
    return KernelSources(context["name"], files, context["actions"], shape.rows * shape.columns)


def stage_context(design: FpgaDesign, index: int) -> dict[str, Any]:
    """What the templates of a stage's own files are filled with."""
    name, kernel, stage = f"stage_{index}", design.kernels[index], design.stages[index]
    program, shape, actions = kernel.program, stage.shape, _actions(design, index)
    streams = program.layout.streams
    longest = max(max(action.values_in, action.values_out) for action in actions)
    return {
        "name": name,
        "worker": stage.worker,
        "shape": shape,
        "receiver_lanes": receiver_lanes(stage.worker, shape.beat_lanes),
        "features": program.features,
        "uses_bf16": program.layout.network.uses_bf16,
        "has_twin": program.fetch_ports > 1,
        "depths": program.depths,
        "reuse": shape.reuse._replace(
            in_place=in_place_distance(program.instructions.values(), shape)
        ),
        "latencies": latencies,
        "program": program,
        "memories": kernel.memories,
        "tables": encode_tables(program),
        "actions": actions,
        # For each neighbour on a stream link: the port to it, and that of its receiver's tokens.
        "streams": [("to_next", "gradients_arrived")] * streams.after
        + [("to_previous", "activations_arrived")] * streams.before,
        # The testbench sends at most two messages in one call.
        "port_depth": 2 * longest // shape.beat_lanes,
        "dram_beats": program.layout.dram_size // shape.beat_lanes,
        "passes": EACH_MICRO_BATCH,
    }


def stage_files(context: Mapping[str, Any]) -> Files:
    name = context["name"]
    own = {
        f"{name}/{name}.cpp": render("kernel.cpp", **context),
        f"{name}/config.hpp": render("config.hpp", **context),
        f"{name}/program.hpp": render("program.hpp", **context),
    }
    if context["streams"]:
        own[f"{name}/{receiver_kernel(name)}.cpp"] = render("receiver.cpp", **context)
    return own
