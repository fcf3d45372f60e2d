"""`bapipe plan`."""

from pathlib import Path
from typing import Annotated

import typer

import bapipe_hls as bp
from bapipe_hls._cli.options import (
    OUTPUT,
    AsJson,
    Freeze,
    InputShape,
    ModelFile,
    Unfreeze,
    named_shapes,
)
from bapipe_hls._cli.terminal import working
from bapipe_hls._files import check_output
from bapipe_hls._recipe.registry import LOSSES, OPTIMIZERS
from bapipe_hls._schedules.registry import SCHEDULES


def plan(
    model: ModelFile,
    cluster: Annotated[str, typer.Option(help="2xzcu104, 2xu250+2xu200, 8xv100 or a TOML file.")],
    batch: Annotated[int, typer.Option(help="Samples in one training step.")],
    output: Annotated[Path | None, typer.Option(*OUTPUT, help="Where to save the plan.")] = None,
    stages: Annotated[int | None, typer.Option(help="Exactly this many stages.")] = None,
    micro_batches: Annotated[int | None, typer.Option(help="Exactly this many.")] = None,
    schedule: Annotated[
        str | None,
        typer.Option(help=f"One of {', '.join(SCHEDULES)}."),
    ] = None,
    split_layers: Annotated[bool, typer.Option(help="Let a cut run through a layer.")] = True,
    spill_weights: Annotated[
        bool,
        typer.Option("--spill-weights", help="Weights that do not fit on chip may stay in DRAM."),
    ] = False,
    link: Annotated[
        str | None,
        typer.Option(
            help="aurora: the cards are cabled. 10GB/s: what if every link had this rate."
        ),
    ] = None,
    memory: Annotated[str | None, typer.Option(help="What if every device had this: 1TB.")] = None,
    profile: Annotated[
        Path | None, typer.Option(help="Measured times, in place of estimates.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="bfp16 (the default on FPGAs) or fp32.")
    ] = None,
    optimizer: Annotated[str, typer.Option(help=f"One of {', '.join(OPTIMIZERS)}.")] = "momentum",
    loss: Annotated[str, typer.Option(help=f"One of {', '.join(LOSSES)}.")] = "cross-entropy",
    batchnorm: Annotated[str, typer.Option(help="train, or frozen statistics.")] = "train",
    freeze: Freeze = None,
    unfreeze: Unfreeze = None,
    input_shape: InputShape = None,
    as_json: AsJson = False,
) -> None:
    """Cut a model into stages that fit a cluster. What is not given is chosen.

    Example: bapipe plan net.onnx --cluster 2xzcu104 --batch 64 -o plan.json
    """
    from bapipe_hls._cli.plans import show_plan
    from bapipe_hls._cluster.cluster_spec import cluster_files

    check_output(output, model, profile, *cluster_files(cluster))
    with working("Planning"):
        loaded = bp.load(model)
        check_output(output, *loaded._files)
        result = bp.plan(
            loaded,
            cluster,
            batch=batch,
            stages=stages,
            micro_batches=micro_batches,
            schedule=schedule,
            split_layers=split_layers,
            spill_weights=spill_weights,
            link=link,
            memory=memory,
            profile=profile,
            precision=precision,
            optimizer=optimizer,
            loss=loss,
            batchnorm=batchnorm,
            freeze=freeze or (),
            unfreeze=unfreeze or (),
            input_shape=named_shapes(input_shape),
        )
    if output:
        result.save(output)
    show_plan(result, as_json)
