"""Boards and verifications, for people to read."""

from dataclasses import asdict

from bapipe_hls._cli.terminal import say, say_json, say_table
from bapipe_hls._cluster.board import Processor
from bapipe_hls._cluster.catalogue import known_boards, known_devices
from bapipe_hls._verify.comparison import TOLERANCE
from bapipe_hls._verify.verify import Verification


def show_boards() -> None:
    say_table(
        ["Board", "Part", "SLRs", "DSP", "LUT", "BRAM36", "URAM", "MHz", "DRAM"],
        (
            [name, board.part, len(board.budgets)]
            + [
                f"{n:,}"
                for n in (board.chip.dsp, board.chip.lut, board.chip.bram36, board.chip.uram)
            ]
            + [board.clock.mhz, f"{board.memory.bytes / 2**30:g} GiB"]
            for name, board in known_boards().items()
        ),
    )
    say("")
    say_table(
        ["For torch", "Device", "Peak fp32 TFLOPS", "Memory", "GB/s"],
        (
            [
                name,
                x.title,
                f"{x.compute.flops / 1e12:g}",
                f"{x.memory.bytes / 2**30:g} GiB",
                f"{x.memory.bytes_per_second / 1e9:g}",
            ]
            for name, x in known_devices().items()
            if isinstance(x, Processor)
        ),
    )


def show_verification(result: Verification, as_json: bool) -> None:
    if as_json:
        say_json(asdict(result))
        return
    say_table(
        [
            "Stage",
            "Predicted cycles",
            "Counted cycles",
            "Estimated DSP",
            "Counted DSP",
            "Rule violations",
        ],
        (
            [
                index,
                f"{s.predicted_cycles:,}",
                f"{s.counted_cycles:,}",
                s.estimated_dsp,
                "?" if s.counted_dsp is None else s.counted_dsp,
                len(s.rule_violations),
            ]
            for index, s in enumerate(result.stages)
        ),
    )
    say(
        f"\nLargest gradient error over {result.micro_batches} micro-batch(es): "
        f"{result.gradient_error:.1e} of the gradient's norm; the limit is {TOLERANCE:.0e}"
        + (", but see the note." if result.notes else ".")
    )
    if result.ok:
        say("The fast build, which trains, gives the same bits as the checked one.")
    for index, stage in enumerate(result.stages):
        for violation in stage.rule_violations:
            say(f"Violation in stage {index}: {violation}.")
    for note in result.notes:
        say(f"Note: {note}")
    for fault in result.faults:
        say(f"Fault: {fault}.")
    say("Verified in emulation." if result.ok else "Verification FAILED.")
