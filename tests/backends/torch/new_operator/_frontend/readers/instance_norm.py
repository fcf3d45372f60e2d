"""InstanceNormalization."""

from bapipe_hls._frontend import roles  # noqa: I001  ruff cannot see the rule's file
from bapipe_hls._frontend.node import OperandSpec, Node, LayerSpec, OutputSpec
from bapipe_hls._frontend.readers.registry import Family, reads
from bapipe_hls._frontend.readers.windows import check_images, per_channel
from bapipe_hls._ir.instance_norm import InstanceNorm


@reads(Family.NORMALISATION, "InstanceNormalization")
def instance_norm(node: Node) -> LayerSpec:
    x = check_images(node, least_rank=3)
    scale = per_channel(node, 1, x.shape[1], roles.SCALE)
    bias = per_channel(node, 2, x.shape[1], roles.BIAS)
    operation = InstanceNorm(node.attribute("epsilon", 1e-5))
    return LayerSpec(operation, [OperandSpec(0), scale, bias], [OutputSpec(x.shape, x.batch)])
