"""This project's simulated figures beside the headline results of the BaPipe paper.

    python benchmarks/paper.py [gpus] [fpgas]

Every plan, the baselines too, is the best that the planner finds for its schedule: GPipe gets its
best cuts, and data parallelism overlaps its all-reduce and may accumulate micro-batches.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import bapipe_hls as bp
from full_size import gnmt, resnet50, vgg16

SAMPLES_A_DEVICE = {"VGG-16": 32, "ResNet-50": 64, "GNMT-8": 64, "GNMT-16": 64}
# The second stands for gloo, which the paper used. It is a what-if, and was not fitted.
LINKS = {"PCIe Gen3 at its peak": None, "10 Gb/s": "10 Gb/s"}
FPGAS = {"4xvcu118": 1.0, "2xvcu129+2xvcu118": 1.05, "4xvcu129": 1.14}  # with the paper's gains
GNMT_SAMPLES, MOST_LAYERS = 32, 1024


def best(model: bp.Model, cluster: str, batch: int, **options: Any) -> bp.Plan | None:
    try:
        return bp.plan(model, cluster, batch=batch, **options)
    except bp.InputError as error:
        if "does not fit" not in str(error):
            raise
        return None


def speed_ups(models: dict[str, bp.Model]) -> None:
    print("| Model | V100s | Link | Chosen | Over data parallelism | Over GPipe |")
    for name, model in models.items():
        for devices in (4, 8):
            for link_name, link in LINKS.items():
                plans = [
                    best(
                        model,
                        f"{devices}xv100",
                        SAMPLES_A_DEVICE[name] * devices,
                        link=link,
                        schedule=x,
                    )
                    for x in (None, "dp", "gpipe")
                ]
                ours, *others = (bp.simulate(plan) for plan in plans if plan)
                ratios = " | ".join(f"{x.step_seconds / ours.step_seconds:.2f}" for x in others)
                print(
                    f"| {name} | {devices} | {link_name} | {ours.schedule} | {ratios} |", flush=True
                )
    print("The paper: up to 3.2 and up to 1.4; and data parallelism is chosen for ResNet-50.")


def largest(fits: Callable[[int], bool]) -> int:
    """An even number of layers."""
    low, high = 2, MOST_LAYERS // 2
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(2 * middle) else (low, middle - 1)
    return 2 * low


def capacities(folder: Path) -> None:
    @cache
    def model(layers: int) -> bp.Model:
        return bp.load(gnmt(folder / "gnmt.onnx", layers))

    def most(devices: int, schedule: str | None) -> int:
        options = {"schedule": schedule, "optimizer": "adam", "split_layers": False}
        batch = GNMT_SAMPLES * 2 * devices
        return largest(
            lambda layers: (
                best(model(layers), f"{devices}xv100", batch, micro_batches=2 * devices, **options)
                is not None
            )
        )

    print("| V100s | Largest GNMT-L | Data parallelism | GPipe |")
    for devices in range(1, 9):
        ours, replicated, gpipe = (most(devices, x) for x in (None, "dp", "gpipe"))
        print(f"| {devices} | {ours} | {replicated} | {gpipe} |", flush=True)
    print("The paper: 4 times data parallelism's, and 2 times GPipe's.")


def on_fpgas(folder: Path) -> None:
    """Memory is that of the fullest stage, on chip and in DRAM."""
    model = bp.load(resnet50(folder / "resnet50.onnx"))
    print("| Cluster | Schedule | Images/s | Fullest stage, GB | Least on chip |")
    for cluster in FPGAS:
        for schedule in ("dp", "fbp-as", None):
            plan = best(model, cluster, 128, link="aurora", spill_weights=True, schedule=schedule)
            if plan is None:
                print(f"| {cluster} | {schedule} | does not fit | | |", flush=True)
                continue
            result = bp.simulate(plan)
            size = max(x.peak_memory_bytes + (x.dram_bytes or 0) for x in result.stages)
            on_chip = min(stage.weights_on_chip or 0 for stage in result.stages)
            print(
                f"| {cluster} | {result.schedule} | {result.samples_per_second:.1f} | "
                f"{size / 1e9:.2f} | {on_chip:.0%} |",
                flush=True,
            )
    print(f"The paper's speed-ups of FBP-AS over data parallelism: {FPGAS}")


def on_gpus(folder: Path) -> None:
    paths = [
        vgg16(folder / "a.onnx"),
        resnet50(folder / "b.onnx"),
        gnmt(folder / "c.onnx", 8),
        gnmt(folder / "d.onnx", 16),
    ]
    speed_ups(dict(zip(SAMPLES_A_DEVICE, map(bp.load, paths), strict=True)))
    capacities(folder)


if __name__ == "__main__":
    tables = {"gpus": on_gpus, "fpgas": on_fpgas}
    with tempfile.TemporaryDirectory() as scratch:
        for chosen in sys.argv[1:] or tables:
            tables[chosen](Path(scratch))
