"""Finds the submodule in which a module and its graph first differ.

It is the innermost one whose input the graph has too, but not its output; or for gradients, the
other way round. Tensors are recognised by sums that do not depend on their layout.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bapipe_hls._from_torch.module import restoring, tensors_in
from bapipe_hls._from_torch.runs import ModuleAndGraph, Trial

_ROUNDING = 1e-4


class _Signature(NamedTuple):
    size: int
    total: float
    norm: float

    @classmethod
    def of(cls, tensor: Tensor) -> "_Signature":
        values = tensor.detach().to_dense().double()
        return cls(values.numel(), float(values.sum()), float(values.norm()))

    def is_among(self, others: Sequence["_Signature"]) -> bool:
        slack = _ROUNDING * self.norm
        return any(
            x.size == self.size
            and abs(x.norm - self.norm) <= slack
            and abs(x.total - self.total) <= slack * math.sqrt(self.size)
            for x in others
        )


@dataclass
class _Signatures:
    """The signatures of some tensors and, after the backward pass, of their gradients."""

    values: list[_Signature] = field(default_factory=list)
    gradients: list[_Signature] = field(default_factory=list)

    def add(self, tensor: Tensor) -> None:
        self.values.append(_Signature.of(tensor))
        if tensor.requires_grad:
            tensor.register_hook(self._add_gradient)  # type: ignore[no-untyped-call]

    def _add_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.gradients.append(_Signature.of(gradient))


def _first_tensor(tree: Any) -> _Signatures:
    signatures = _Signatures()
    for tensor in tensors_in(tree)[:1]:
        signatures.add(tensor)
    return signatures


class _Call(NamedTuple):
    name: str
    entering: _Signatures
    leaving: _Signatures


def wrong_output(pair: ModuleAndGraph, trial: Trial, number: int) -> str | None:
    """The submodule whose output first differs in that pass of the trial, if one stands out."""
    ours = _graph_signatures(pair, trial, number)
    known = [x for signatures in ours.values() for x in signatures.values]
    for name, entering, leaving in _Recorder(pair, trial).passes[number]:
        results = [x for result in _results_of(pair, name) for x in ours[result].values]
        if _diverges(entering.values, known, leaving.values, results or known):
            return name
    return None


def wrong_gradient(pair: ModuleAndGraph, trial: Trial) -> str | None:
    """A hook that changes a gradient acts between two submodules, so its owner is named first."""
    recorder = _Recorder(pair, trial)
    if recorder.hooked:
        return recorder.hooked[0]
    known = [x for y in _graph_signatures(pair, trial, 0).values() for x in y.gradients]
    calls = recorder.passes[0]
    return next(
        (
            x.name
            for x in calls
            if _diverges(x.leaving.gradients, known, x.entering.gradients, known)
        ),
        None,
    )


def _diverges(
    before: Sequence[_Signature],
    ours_before: Sequence[_Signature],
    after: Sequence[_Signature],
    ours_after: Sequence[_Signature],
) -> bool:
    return any(x.is_among(ours_before) for x in before) and any(
        not x.is_among(ours_after) for x in after
    )


def _graph_signatures(pair: ModuleAndGraph, trial: Trial, number: int) -> dict[str, _Signatures]:
    found: dict[str, _Signatures] = defaultdict(_Signatures)
    pair.run_graph(trial, False, lambda at, name, x: found[name].add(x) if at == number else None)
    return found


def _results_of(pair: ModuleAndGraph, submodule: str) -> set[str]:
    """The activations that it makes, and that are read outside it."""

    def is_own(tensor: str) -> bool:
        return f"{pair.makers.get(tensor)}.".startswith(f"{submodule}.")

    outside = (layer for layer in pair.graph.layers if not any(map(is_own, layer.outputs)))
    read = (x for layer in outside for x in layer.inputs if isinstance(x, str))
    return set(filter(is_own, (*read, pair.graph.output_name)))


class _Recorder(TorchFunctionMode):
    """Runs the trial on the module, and watches its submodules."""

    def __init__(self, pair: ModuleAndGraph, trial: Trial) -> None:
        self.passes: list[list[_Call]] = []  # each in the order in which its calls end
        self.hooked: list[str] = []  # whoever has a hook that changed a gradient
        self._running: list[tuple[str, _Signatures]] = [("", _Signatures())]
        with restoring(pair.module), self:
            for name, part in pair.module.named_modules():
                if not isinstance(part, torch.jit.ScriptModule):  # which takes no hooks
                    self._watch(name, part)
            pair.run_module(trial, False, lambda: self.passes.append([]))

    def _watch(self, name: str, part: nn.Module) -> None:
        def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
            self._running.append((name, _first_tensor((args, kwargs))))

        def leave(_: nn.Module, args: Any, output: Any) -> None:
            self.passes[-1].append(_Call(*self._running.pop(), _first_tensor(output)))

        part.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
        part.register_forward_hook(leave)
        for hooks in (part._backward_hooks, part._backward_pre_hooks):
            hooks.update({key: partial(self._run_hook, name, hook) for key, hook in hooks.items()})

    def _run_hook(self, owner: str, hook: Any, *args: Any) -> Any:
        result = hook(*args)
        self.hooked += [owner] * (result is not None)
        return result

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.register_hook:
            args = args[0], partial(self._run_hook, self._running[-1][0], args[1])
        return function(*args, **kwargs or {})
