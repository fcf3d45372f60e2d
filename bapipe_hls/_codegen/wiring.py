"""What each board holds, and the scripts that build it.

A board has compute units, the streams that join them, and the cables to its neighbours.
"""

from dataclasses import dataclass, field
from typing import Literal

from bapipe_hls._cluster.board import Board
from bapipe_hls._codegen.build_file import StageBuild, aurora_kernel, hls_project, receiver_kernel
from bapipe_hls._codegen.sources import Files, render
from bapipe_hls._codegen.stamps import DIGESTS, board_name, stamp_file, stamp_of
from bapipe_host.manifest import Manifest, Receiver, StageManifest

_Masters = dict[str, tuple[str, ...]]  # the arguments that each AXI master carries

_STAGE_MASTERS: _Masters = {"gmem": ("buf_in", "buf_fetch", "buf_out", "buf_spill")}
_RECEIVER_MASTERS: _Masters = {"gmem": ("buf_spill",)}

_LINK_DEPTH = 32  # a receiver is always draining, so this only has to span SLRs
_SHALLOWEST_FIFO = 16  # of the AXI4-Stream Data FIFO, whose depths are powers of two

# Vivado's IP for the processor of a part, by how the part's name goes on after "xc", "xa" or "xq".
_PROCESSORS = {"7z": "processing_system7", "zu": "zynq_ultra_ps_e", "k2": "zynq_ultra_ps_e"}


@dataclass(frozen=True)
class ComputeUnit:
    """One instance of a kernel on a board."""

    name: str
    kernel: str
    region: int
    masters: _Masters
    stage_region: int  # it uses the DRAM bank of this region, which is its stage's


@dataclass(frozen=True)
class Stream:
    """Each end is a unit's name and its port."""

    source: tuple[str, str]
    sink: tuple[str, str]
    depth: int


@dataclass
class Wiring:
    index: int
    board: Board
    units: list[ComputeUnit] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    cables: dict[int, int] = field(default_factory=dict)  # the QSFP port that faces each neighbour

    @property
    def name(self) -> str:
        return board_name(self.index)

    @property
    def kernels(self) -> dict[str, list[str]]:
        """The names of each kernel's units."""
        kernels: dict[str, list[str]] = {}
        for unit in self.units:
            kernels.setdefault(unit.kernel, []).append(unit.name)
        return kernels

    @property
    def ports(self) -> list[int]:
        return sorted(self.cables.values())

    @property
    def processor(self) -> str | None:
        return _PROCESSORS.get(self.board.part.lower()[2:4])

    @property
    def product(self) -> Literal["xclbin", "overlay", "ip"]:
        if self.board.flow == "vitis":
            return "xclbin" if self.board.platform else "ip"
        return "overlay" if self.processor and self.board.board_part else "ip"

    @property
    def obstacle(self) -> str | None:
        """Why the board's kernels cannot be linked, if they cannot."""
        qsfp = self.board.qsfp if self.product == "xclbin" else None
        if self.product == "ip" or len(self.cables) <= (len(qsfp.ports) if qsfp else 0):
            return None
        has = f"it has only {len(qsfp.ports)}" if qsfp else "its file has no [qsfp] for a platform"
        return f"its Aurora links need {len(self.cables)} QSFP port(s), and {has}"

    def bank(self, unit: ComputeUnit) -> str | None:
        """None leaves the unit on the platform's default bank."""
        names = self.board.banks.names if self.board.banks else ()
        return names[unit.stage_region] if unit.stage_region < len(names) else None

    def cable_to(self, other: "Wiring") -> str:
        """The Aurora core on the first port for an earlier board, and on the last for a later."""
        last = len(self.board.qsfp.ports) - 1 if self.board.qsfp else 1
        self.cables[other.index] = last if other.index > self.index else 0
        return aurora_kernel(self.cables[other.index])


def wire(manifest: Manifest, boards: list[Board]) -> list[Wiring]:
    """`boards` has each stage's. Boards that hold no stage are left out."""
    stages = manifest.stages
    wirings = {x.board: Wiring(x.board, board) for x, board in zip(stages, boards, strict=True)}
    # A receiver may be a whole step ahead of its stage, with a token for each micro-batch.
    tokens = max(_SHALLOWEST_FIFO, 1 << (manifest.micro_batches - 1).bit_length())
    for stage in stages:
        here = wirings[stage.board]
        here.units.append(
            ComputeUnit(stage.kernel, stage.kernel, stage.region, _STAGE_MASTERS, stage.region)
        )
        for receiver in stage.receivers:
            sender, onward = stages[receiver.sender], "forward" in receiver.values
            _add_receiver(here, stage, receiver, "activations" if onward else "gradients", tokens)
            source = (sender.kernel, "to_next" if onward else "to_previous")
            _join(wirings[sender.board], source, here, (receiver.name, "link"))
    return list(wirings.values())


def _add_receiver(
    wiring: Wiring, stage: StageManifest, receiver: Receiver, carries: str, tokens: int
) -> None:
    kernel = receiver_kernel(stage.kernel)
    region = wiring.board.receivers_region(stage.region)
    wiring.units.append(ComputeUnit(receiver.name, kernel, region, _RECEIVER_MASTERS, stage.region))
    wiring.streams.append(
        Stream((receiver.name, "arrived"), (stage.kernel, f"{carries}_arrived"), tokens)
    )


def _join(there: Wiring, source: tuple[str, str], here: Wiring, sink: tuple[str, str]) -> None:
    if there is not here:
        there.streams.append(Stream(source, (there.cable_to(here), "tx_axis"), _LINK_DEPTH))
        source = (here.cable_to(there), "rx_axis")
    here.streams.append(Stream(source, sink, _LINK_DEPTH))


def stage_scripts(stage: StageBuild, board: Board) -> Files:
    """One for each top function. The stage's own runs the testbench, which calls them all."""
    files = {}
    for top in stage.tops:
        project = hls_project(stage.kernel, top)
        files[f"{stage.kernel}/run_{project}.tcl"] = render(
            "run_hls.tcl",
            top=top,
            others=[other for other in stage.tops if other != top],
            project=project,
            board=board,
            simulations=[
                x for x in ("csim", "cosim") if top == stage.kernel and not stage.why_not(x)
            ],
            refusal=top == stage.kernel and stage.why_not("cosim"),
        )
    return files


def board_scripts(wiring: Wiring, stages: list[StageBuild], manifest: Manifest) -> Files:
    if wiring.product == "ip" or wiring.obstacle:
        return {}
    context = {
        "wiring": wiring,
        "board": wiring.board,
        "cores": {port: aurora_kernel(port) for port in wiring.ports},
        "projects": [
            f"{stage.kernel}/{hls_project(stage.kernel, top)}"
            for stage in stages
            for top in stage.tops
            if top in wiring.kernels
        ],
    }
    names = ["block_design.tcl"] if wiring.product == "overlay" else ["link.cfg"]
    names += ["qsfp.cfg"] * bool(wiring.cables)
    files = {name: render(name, **context) for name in names}
    files[DIGESTS] = stamp_file(stamp_of(x for x in manifest.stages if x.board == wiring.index))
    return {f"{wiring.name}/{name}": content for name, content in files.items()}
