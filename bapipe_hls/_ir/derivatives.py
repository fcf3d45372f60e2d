"""Each primitive's derivatives: the terms that it adds to its operands' gradients."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from bapipe_hls._ir.builder import lane_of, spread_over
from bapipe_hls._ir.primitive import (
    Access,
    Op,
    Operand,
    Primitive,
    access,
    scan_groups,
)
from bapipe_hls._ir.store import ConstantPool, ParameterStore
from bapipe_hls._ir.views import Buffer, Home, lane_view

_Term = tuple[Op, tuple[Operand, ...]]


def _varying(primitives: Iterable[Primitive]) -> set[Buffer]:
    """The buffers that depend on a trained parameter."""
    varying: set[Buffer] = set()
    for steps, body in scan_groups(primitives):
        for primitive in body * min(steps, 2):  # a scan's results come round to its start
            sources = [source.buffer for _, source in primitive.differentiable_inputs]
            varying.update(buffer for buffer in sources if buffer.home is Home.TRAINED)
            if not varying.isdisjoint(sources):
                varying.add(primitive.out.buffer)
    return varying


def _only_pooled(primitives: Sequence[Primitive]) -> set[Buffer]:
    """The results of ReLUs that go only to a maximum. That is zero only where they all are, so the
    ReLU's mask can be applied to the maximum's gradient, which is smaller."""
    uses = Counter(x.buffer for p in primitives for x in (p.out, *p.inputs))
    whole_ones = [p for p in primitives if not p.scan and not p.out.view.partial]
    rectified = {p.out.buffer for p in whole_ones if (p.op, p.operands[1:]) == (Op.MAXIMUM, (0.0,))}
    pooled = (p.inputs[0].buffer for p in whole_ones if p.by_max and p.operands[1:] == (1.0,))
    return {buffer for buffer in pooled if buffer in rectified and uses[buffer] == 2}


def _only_dropped(primitives: Sequence[Primitive]) -> set[Buffer]:
    """The results of softmaxes that go only to a dropout. A softmax needs just the product of its
    result and its gradient. That is the same after the dropout, so no mask need be drawn again."""
    uses = Counter(x.buffer for p in primitives for x in (p.out, *p.inputs))
    softmaxes = {p.out for p in primitives if p.normalises and p.normalises.is_softmax}
    dropped = (x for p in primitives if p.op is Op.DROPOUT for x in p.inputs)
    return {x.buffer for x in dropped if x in softmaxes and uses[x.buffer] == 2}


class Derivatives:
    """For the primitives of one forward pass. What a term needs first goes into `recorded`."""

    def __init__(
        self, primitives: Sequence[Primitive], store: ParameterStore, recorded: list[Primitive]
    ) -> None:
        self.pool = ConstantPool(store.lanes, store.constants)
        self.varying, self._pooled = _varying(primitives), _only_pooled(primitives)
        self._weighted = _only_dropped(primitives)  # their gradients are kept times the tensor
        self._lanes, self._recorded = store.lanes, recorded
        self._totals: dict[object, Access] = {}  # BatchNorm's sums of upstream gradients

    def terms(self, forward: Primitive, upstream: Access) -> Iterator[Primitive]:
        """For each operand, primitives that have it as `out` and compute its share."""
        if forward.normalises:
            return self._row_terms(forward, upstream)
        if forward.standardises and forward.inputs[0].buffer in self.varying:
            return self._standardised_terms(forward, upstream)
        return self._terms(forward, upstream)

    def _terms(self, forward: Primitive, upstream: Access) -> Iterator[Primitive]:
        for position, source in forward.differentiable_inputs:
            if source.buffer in self.varying:
                op, operands = self._derivative(forward, position, upstream)
                draw = forward.draw if op is Op.DROPOUT else None
                side = "weight" if source.buffer.home is Home.TRAINED else "input"
                note = f"{forward.note}: {side} gradient"
                term = Primitive(op, forward.extents, source, operands, note, draw=draw)
                yield replace(term, padding_row=forward.padding_row)

    def _row_terms(self, forward: Primitive, upstream: Access) -> Iterator[Primitive]:
        """The gradient of a softmax or of a LayerNorm, which needs the result and not the input."""
        assert forward.normalises
        (x, factor, is_softmax), y = forward.normalises, forward.out
        if x.buffer not in self.varying:
            return
        everywhere, rows = forward.extents, forward.extents_of(factor.loops)

        def term(extents: tuple[int, ...], out: Access, *operands: Operand) -> Primitive:
            return Primitive(Op.MULTIPLY_ADD, extents, out, operands, f"{forward.note}: gradient")

        def value(extents: tuple[int, ...], like: Access, *operands: Operand) -> Access:
            self._recorded.append(term(extents, fresh_like(like, self._lanes), *operands))
            return self._recorded[-1].out

        if y.buffer in self._weighted:
            negated = value(everywhere, factor, upstream, -1.0)
            yield term(everywhere, x, value(everywhere, y, y, negated, upstream), 1.0)
            return
        dot = value(everywhere, factor, upstream, y)
        if is_softmax:
            yield term(everywhere, x, value(everywhere, y, dot, -1.0, upstream), y)
            return
        each = -math.prod(rows) / math.prod(everywhere)
        means = value(everywhere, factor, upstream, each), value(rows, factor, dot, each)
        intercept, slope = (value(rows, factor, own, factor) for own in means)
        yield term(everywhere, x, value(everywhere, y, y, slope, intercept), 1.0)
        yield term(everywhere, x, upstream, factor)

    def _standardised_terms(self, forward: Primitive, upstream: Access) -> Iterator[Primitive]:
        """What the general rules would give through the mean and the variance, in half the passes
        over x: two sums, and then upstream * scale + x * slope + intercept.

        Padding has no upstream gradient, so the sums need no mask. Its slope and intercept are
        zero, so it passes none on."""
        assert forward.standardises
        (x, scale, offset), (negated_mean, inverse, shares) = forward.inputs, forward.standardises
        everywhere, channels = forward.extents, forward.extents_of(scale.loops)

        def term(extents: tuple[int, ...], out: Access, *operands: Operand) -> Primitive:
            return Primitive(Op.MULTIPLY_ADD, extents, out, operands, f"{forward.note}: gradient")

        def value(
            *operands: Operand, over: tuple[int, ...] = channels, like: Access = scale
        ) -> Access:
            self._recorded.append(term(over, fresh_like(like, self._lanes), *operands))
            return self._recorded[-1].out

        # Two branches that are added have the same upstream gradient.
        if (key := (upstream, everywhere, scale.indices, scale.view.strides)) not in self._totals:
            self._totals[key] = value(upstream, 1.0, over=everywhere)
        total, dot = self._totals[key], value(upstream, x, over=everywhere)
        for source, share in ((scale, dot), (offset, total)):
            if source.buffer in self.varying:
                yield term(channels, source, share, 1.0)
        count = math.prod(everywhere[1:] if shares else everywhere) // math.prod(channels)
        each = value(scale, -1 / count)
        slope = value(value(value(negated_mean, total, dot), inverse), value(each, inverse))
        intercept = value(negated_mean, slope, value(total, each))
        if shares:
            by_sample = forward.extents_of(scale.loops | shares.loops)
            like = spread_over(lane_view(by_sample, lane_of([x.view]), self._lanes), everywhere)
            slope, intercept = (
                value(y, shares, over=by_sample, like=like) for y in (slope, intercept)
            )
        yield term(everywhere, x, value(x, slope, intercept, over=everywhere, like=x), 1.0)
        yield term(everywhere, x, upstream, scale)

    def _derivative(self, forward: Primitive, position: int, upstream: Access) -> _Term:
        """The upstream gradient times the partial derivative by one operand, at each point."""
        a, b, *_ = (*forward.operands, 0.0)
        out = forward.out
        if forward.by_max:
            return self._through_maximum(forward, upstream)
        match forward.op, position:
            case Op.PRODUCT | Op.LOOKUP, _:
                return forward.op, (upstream, (b, a)[position])
            case Op.MULTIPLY_ADD, _:
                return Op.MULTIPLY_ADD, (upstream, (b, a, 1.0)[position])
            case Op.IF_GREATER | Op.IF_EQUAL | Op.IF_BETWEEN, 2:
                return forward.op, (a, b, upstream)
            case Op.MAXIMUM, 0 if out.buffer in self._pooled:
                return Op.MULTIPLY_ADD, (upstream, 1.0)
            case Op.MAXIMUM, 0:
                return Op.IF_GREATER, (out, b, upstream)
            case Op.MINIMUM, 0:
                return Op.IF_GREATER, (b, out, upstream)
            case Op.MAXIMUM | Op.MINIMUM, 1:
                return Op.IF_EQUAL, (out, b, upstream)
            case Op.DIVIDE, 0:
                return Op.DIVIDE, (upstream, b)
            case Op.DIVIDE, 1:
                negated = self._fma(forward, upstream, -1.0)
                return Op.DIVIDE, (self._fma(forward, negated, out), b)
        return self._through_function(forward, upstream)

    def _through_function(self, forward: Primitive, upstream: Access) -> _Term:
        (x, *_), out = forward.abc, forward.out
        assert forward.op is Op.DROPOUT or forward.operands[1:] in ((), (1.0,))
        match forward.op:
            case Op.CLIP:
                return Op.IF_BETWEEN, (forward.ceiling, out, upstream)
            case Op.DROPOUT:  # whose first operand is a number
                is_weighted = forward.inputs[0].buffer in self._weighted
                return (
                    (Op.MULTIPLY_ADD, (upstream, out))
                    if is_weighted
                    else (Op.DROPOUT, (x, upstream))
                )
            case Op.SQUARE:
                return Op.MULTIPLY_ADD, (self._fma(forward, upstream, 2.0), x)
            case Op.EXP:
                return Op.MULTIPLY_ADD, (upstream, out)
            case Op.LOG:
                return Op.DIVIDE, (upstream, x)
            case Op.SQRT:
                return Op.DIVIDE, (self._fma(forward, upstream, 0.5), out)
            case Op.GELU:
                return Op.GELU_SLOPE, (x, upstream)
            case Op.ERF:
                power = self._fma(forward, self._fma(forward, x, -1.0), x)
                return Op.EXP, (power, self._fma(forward, upstream, 2 / math.sqrt(math.pi)))
            case Op.RECIPROCAL:
                negated = self._fma(forward, upstream, -1.0)
                return Op.MULTIPLY_ADD, (self._fma(forward, negated, out), out)
            case Op.INVERSE_ROOT:
                half = self._fma(forward, self._fma(forward, upstream, -0.5), out)
                return Op.MULTIPLY_ADD, (self._fma(forward, half, out), out)
            case Op.LOGISTIC | Op.TANH:  # (1 - y) y, and 1 - y y
                is_tanh = forward.op is Op.TANH
                rest = self._fma(
                    forward, self._fma(forward, out, out) if is_tanh else out, -1.0, 1.0
                )
                slope = rest if is_tanh else self._fma(forward, rest, out)
                return Op.MULTIPLY_ADD, (upstream, slope)
        raise AssertionError(f"no derivative of {forward.op}")

    def _fma(self, forward: Primitive, *operands: Operand) -> Access:
        """Records a * b + c over the loops of the forward output alone."""
        extents = forward.extents_of(forward.out.loops)
        out = fresh_like(forward.out, self._lanes)
        note = f"{forward.note}: derivative"
        self._recorded.append(Primitive(Op.MULTIPLY_ADD, extents, out, operands, note))
        return out

    def _through_maximum(self, forward: Primitive, upstream: Access) -> _Term:
        """Among equal values the first takes the whole gradient, as in torch."""
        loops = forward.reduced or [len(forward.extents) - 1]
        shape = [forward.extents[loop] for loop in loops]
        rank = access(self.pool.constant(np.arange(math.prod(shape), 0, -1).reshape(shape)), *loops)
        winner = fresh_like(forward.out, self._lanes)
        operands: tuple[Operand, ...] = (forward.operands[0], forward.out, rank)
        note = f"{forward.note}: find the winner"
        self._recorded.append(
            Primitive(Op.IF_EQUAL, forward.extents, winner, operands, note, by_max=True)
        )
        if forward.inputs[0].buffer in self._pooled:
            masked, extents = fresh_like(forward.out, self._lanes), forward.extents_of(winner.loops)
            operands = (forward.out, 0.0, upstream)
            self._recorded.append(Primitive(Op.IF_GREATER, extents, masked, operands, "relu: mask"))
            upstream = masked
        return Op.IF_EQUAL, (winner, rank, upstream)


def fresh_like(like: Access, lanes: int) -> Access:
    """An access with the same indices into a new buffer."""
    view = like.view
    if not view.partial:
        return like.over(Buffer(view.buffer.size))
    spread = [
        abs(stride) * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)
    ]
    outermost = spread.index(max(spread))
    return like._replace(view=lane_view(view.shape, view.lane or 0, lanes, outermost=outermost))
