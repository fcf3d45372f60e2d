"""The output of `bapipe inspect`."""

from dataclasses import asdict

from bapipe_hls._cli.terminal import say, say_json, say_table
from bapipe_hls._frontend.inspection import Inspection, TensorReport
from bapipe_hls._graph.weights import Role
from bapipe_hls._text import listed


def show_inspection(result: Inspection, as_json: bool) -> None:
    if as_json:
        say_json(asdict(result))
        return
    if result.tensors:
        say_table(["Tensor", "Shape", "Status", "Reason"], map(_tensor_row, result.tensors))
    if result.layers:
        say("")
        say_table(
            ["Layer", "Operator", "Output", "Parameters", "MACs"],
            (
                [x.name, x.op_type, list(x.shape), f"{x.parameters:,}", f"{x.macs:,}"]
                for x in result.layers
            ),
        )
    say(
        f"\n{result.parameters:,} trained values in {len(result.trained):,} tensors; "
        f"{result.macs:,} MACs in a sample's forward pass."
    )
    for warning in result.warnings:
        say(f"\nWarning: {warning}")
    if result.unsupported:
        say("\nThe model cannot be trained, and the figures stop at these unsupported nodes:")
        for node in result.unsupported:
            say(f"  {node}")


def _tensor_row(tensor: TensorReport) -> list[object]:
    status = Role.FROZEN.value if tensor.role == Role.STATISTIC.value else tensor.role
    if tensor.tied:
        return [
            tensor.name,
            list(tensor.shape),
            "tied",
            f"trained as one by {listed(tensor.layers)}",
        ]
    return [tensor.name, list(tensor.shape), status, tensor.reason]
