"""Resize, and Upsample before it, as a weighted sum of neighbours along each axis."""

import math
from collections.abc import Callable

import numpy as np

from bapipe_hls._frontend.arrays import Array
from bapipe_hls._frontend.limits import MAX_AXIS
from bapipe_hls._frontend.node import LayerSpec, Node, OperandSpec, OutputSpec
from bapipe_hls._frontend.readers.registry import Family, reads
from bapipe_hls._graph import operations as ops

# Where place x of the output lies in the input, given the scale and the two lengths.
_COORDINATES: dict[str, Callable[[Array, float, int, int], Array]] = {
    "half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda x, scale, old, new: (x + 0.5 - new / 2) / scale + (old - 1) / 2,
    "pytorch_half_pixel": lambda x, scale, old, new: ((x + 0.5) / scale - 0.5) * (new > 1),
    "align_corners": lambda x, scale, old, new: x * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda x, scale, old, new: x / scale,
    "tf_half_pixel_for_nn": lambda x, scale, old, new: (x + 0.5) / scale,
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_FIRST_WITH_COORDINATES = 11


@reads(Family.MOVES, "Resize", "Upsample")
def resize(node: Node) -> LayerSpec:
    x = node.input(0)
    changed = {
        axis: (scale, new)
        for axis, (scale, new) in _scales(node).items()
        if (scale, new) != (1, x.shape[axis])
    }
    node.moves(x, changed, "resizes")
    taps = tuple(_taps(node, axis, *change) for axis, change in changed.items())
    sizes = enumerate(x.shape, -len(x.shape))
    shape = tuple(changed[axis][1] if axis in changed else size for axis, size in sizes)
    return LayerSpec(ops.Resample(taps), [OperandSpec(0)], [OutputSpec(shape, x.batch)])


def _scales(node: Node) -> dict[int, tuple[float, int]]:
    """For each axis, its scale and its new length."""
    shape = node.input(0).shape
    axes = [node.axis(axis, len(shape)) for axis in node.attribute("axes") or range(len(shape))]
    lengths = [shape[axis] for axis in axes]
    scales = node.setting(1 if node.opset < _FIRST_WITH_COORDINATES else 2, "scales", kinds="f")
    sizes = node.setting(3)
    given = sizes or scales or []
    if len(given) != len(axes) or not all(0 < value <= MAX_AXIS for value in given):
        node.refuse(f"it needs a positive scale or size for each of {len(axes)} axes")
    if sizes:
        scales = [new / old for new, old in zip(sizes, lengths, strict=True)]
        policy = node.choice("keep_aspect_ratio_policy", ["stretch", "not_larger", "not_smaller"])
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
            sizes = [math.floor(scales[0] * old + 0.5) for old in lengths]
    else:
        scales = given
        sizes = [
            int(np.float32(scale) * np.float32(old))
            for scale, old in zip(scales, lengths, strict=True)
        ]
    if not all(0 < size <= MAX_AXIS for size in sizes):
        node.refuse(f"its new sizes {sizes} must be from 1 to {MAX_AXIS:,}")
    return dict(zip(axes, zip(scales, sizes, strict=True), strict=True))


def _taps(node: Node, axis: int, scale: float, new: int) -> ops.Taps:
    old, mode = (
        node.input(0).shape[axis],
        node.choice("mode", ["nearest", "linear", "bilinear", "cubic"]),
    )
    if node.opset < _FIRST_WITH_COORDINATES:
        coordinates, rounding = "asymmetric", "floor" if scale >= 1 else "ceil"
    else:
        coordinates = node.choice("coordinate_transformation_mode", list(_COORDINATES))
        rounding = node.choice("nearest_mode", list(_ROUNDINGS))
    if coordinates == "align_corners" and not math.isclose(scale * old, new, rel_tol=1e-6):
        node.refuse(
            "ONNX and onnxruntime disagree on align_corners where a scale gives no whole size. "
            "Give it sizes instead"
        )
    node.check_taps(new)
    places = _COORDINATES[coordinates](np.arange(new, dtype=float), scale, old, new)
    if mode == "nearest":
        # A scale is rounded to float32, which must not move a place across a tie.
        positions = _ROUNDINGS[rounding](places.astype(np.float32))[None]
        shares = np.ones(positions.shape)
    else:
        positions, shares = _interpolated(node, places, old, scale, cubic=mode == "cubic")
    return ops.Taps(axis, np.clip(positions, 0, old - 1).astype(np.int64), shares)


def _interpolated(
    node: Node, places: Array, old: int, scale: float, cubic: bool
) -> tuple[Array, Array]:
    stretch = min(scale, 1) if node.attribute("antialias", 0) else 1
    reach = math.ceil((1 + cubic) / stretch)
    node.check_taps(2 * reach * len(places))
    positions = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(positions - places) * stretch
    if cubic:  # Keys's kernel
        a = node.attribute("cubic_coeff_a", -0.75)
        far = np.where(d < 2, a * (d - 1) * (d - 2) ** 2, 0)
        shares = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, far)
    else:
        shares = np.maximum(1 - d, 0)
    if node.attribute("exclude_outside", 0):
        shares = np.where((positions >= 0) & (positions < old), shares, 0)
    return positions, shares / shares.sum(axis=0)
