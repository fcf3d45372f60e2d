"""Builds a kernel's hardware as synthesis would, keeping only a count of its operators.

Every call site gets its own copy of its function, unrolled loops repeat their bodies, constants
flow through calls and through variables that never change, and a branch that they rule out is
dropped. No operator is shared, and none is dropped for having no use.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from bapipe_hls._verify.rules import values
from bapipe_hls._verify.rules.source_rules import bound_operations, operator_of
from bapipe_hls._verify.rules.tree import (
    LOOPS,
    Category,
    Function,
    Kind,
    Node,
    SourceLine,
    Variable,
    Violation,
)
from bapipe_hls._verify.rules.values import Unknown, Value, is_power_of_two, takes_one_adder

# ---- What holds for a function whatever its arguments are


class _Summary(NamedTuple):
    changed: set[Variable]  # after they are given their first value
    irregular: set[Node]  # loops whose body changes their counter
    bound: dict[Node, str]  # the implementation that a bind_op gives an operation
    costly: set[Node]  # code that may hold a loop, or an operator that is counted or checked


class _Summaries(dict[Function, _Summary]):
    def __missing__(self, function: Function) -> _Summary:
        bound = {
            operation: str(node.options.get("impl"))
            for node in function.nodes
            if node.is_pragma("bind_op")
            for operation in bound_operations(node, function)
        }
        costly: set[Node] = set()
        for node in reversed(function.nodes):  # children first
            calls_costly = node.function and self[node.function].costly
            if calls_costly or node in bound or _costs(node) or costly.intersection(node.children):
                costly.add(node)
        irregular = {
            loop
            for loop in function.nodes
            if loop.kind is Kind.FOR
            and set(_changed(loop.children[-1])).intersection(_changed(loop.children[2]))
        }
        self[function] = _Summary(set(_changed(function.body)), irregular, bound, costly)
        return self[function]


def _picks_bank(node: Node) -> bool:
    """Whether it takes the last index of an array that has several."""
    nested = node.kind is Kind.INDEX and node.children[0].uncast().kind is Kind.INDEX
    return nested and node.type.category is not Category.ARRAY


def _costs(node: Node) -> bool:
    name = operator_of(node)
    if name == "mul":
        return not any(c.value is not None and takes_one_adder(c.value) for c in node.children)
    if node.text in ("/", "%") and node.type.category is Category.INTEGER:
        return not is_power_of_two(node.children[1].value or 0)
    return name.startswith("f") or node.kind in LOOPS or _picks_bank(node)


def _changed(node: Node, only_read: bool = False) -> Iterator[Variable]:
    """A number that is merely read is under a cast, or is an arm of a choice that is."""
    if node.kind is Kind.VARIABLE and node.variable and not only_read and not node.type.const:
        yield node.variable
    for child in node.children:
        yield from _changed(
            child, node.kind is Kind.CAST or (node.kind is Kind.CHOICE and only_read)
        )


# ---- One instance of a function for each call

_DSP_INPUT_BITS = (18, 27)
_MOST_ITERATIONS = 1 << 16
_EXITS = (Kind.RETURN, Kind.BREAK, Kind.CONTINUE)

Exit = Kind | None  # how a statement is sure to end, if not by reaching its end


@dataclass
class Hardware:
    # By bind_op's names, but that "mul" is too wide for one DSP and "mac" is not.
    operators: Counter[str] = field(default_factory=Counter)
    units: Counter[SourceLine] = field(
        default_factory=Counter
    )  # pipelines that do arithmetic on data

    def add(self, other: "Hardware") -> None:
        self.operators.update(other.operators)
        self.units.update(other.units)


@dataclass
class _Frame:
    summary: _Summary
    pipelined: bool
    known: dict[Variable, Value] = field(default_factory=dict)
    returned: list[Value] = field(default_factory=list)
    built: Hardware = field(default_factory=Hardware)


def elaborate(top: Function) -> tuple[Hardware, set[Violation]]:
    builder = _Builder()
    _, built = builder.instance(top, tuple(values.unknown(p.type) for p in top.parameters), False)
    for place, copies in built.units.items():
        if copies > 1:
            text = f"this pipeline is built {copies} times, once for each call site, with its DSPs"
            builder.violations.add(Violation(place, "one call site", text))
    return built, builder.violations


class _Builder:
    def __init__(self) -> None:
        self.violations: set[Violation] = set()
        self._summaries = _Summaries()
        self._instances: dict[object, tuple[list[Value], Hardware]] = {}
        self._expressions: dict[Kind, Callable[[Node, _Frame], Value]] = {
            Kind.ASSIGN: self._assign,
            Kind.BINARY: self._binary,
            Kind.CALL: self._call,
            Kind.CHOICE: self._choice,
            Kind.INDEX: self._index,
        }
        self._statements: dict[Kind, Callable[[Node, _Frame], Exit]] = {
            Kind.BLOCK: self._block,
            Kind.CASE: self._block,
            Kind.DECLARE: self._declare,
            Kind.FOR: self._loop,
            Kind.IF: self._if,
            Kind.SWITCH: self._switch,
            Kind.WHILE: self._loop,
        }

    def instance(
        self, function: Function, arguments: tuple[Value, ...], pipelined: bool
    ) -> tuple[list[Value], Hardware]:
        key = (function, arguments, pipelined)
        if key not in self._instances:
            frame = _Frame(self._summaries[function], pipelined)
            for parameter, value in zip(function.parameters, arguments, strict=False):
                if parameter not in frame.summary.changed:
                    frame.known[parameter] = value
            self._body(function.body, frame)
            self._instances[key] = frame.returned, frame.built
        return self._instances[key]

    def _value(self, node: Node, frame: _Frame) -> Value:
        kind = node.kind
        if kind is Kind.CAST:
            return values.cast(self._value(node.children[0], frame), node.type)
        if kind is Kind.VARIABLE and node.variable in frame.known:
            return frame.known[node.variable]
        if node.value is not None:
            return node.value
        if kind in self._expressions:
            return self._expressions[kind](node, frame)
        if kind is Kind.UNARY:
            return values.unary(node.text, self._value(node.children[0], frame), node.type)
        for child in node.children:
            self._run(child, frame)
        return values.unknown(node.type)

    def _binary(self, node: Node, frame: _Frame) -> Value:
        left, right = node.children
        a = self._value(left, frame)
        if node.text not in ("&&", "||"):
            return self._operate(node, a, self._value(right, frame), frame)
        deciding = int(node.text == "||")
        if a == deciding:
            return deciding
        b = self._value(right, frame)
        return b if b == deciding or not isinstance(a, Unknown) else a

    def _assign(self, node: Node, frame: _Frame) -> Value:
        target = node.children[0]
        old, new = (self._value(child, frame) for child in node.children)
        if node.text:
            new = self._operate(node, old, new, frame)
        if target.variable in frame.known:  # the counter of a loop that is being unrolled
            frame.known[target.variable] = values.cast(new, target.type)
        return values.unknown(node.type)

    def _operate(self, node: Node, a: Value, b: Value, frame: _Frame) -> Value:
        result = values.binary(node.text, a, b, node.type)
        if not isinstance(result, Unknown) or node not in frame.summary.costly:
            return result
        name = operator_of(node)
        if name == "mul" and not values.takes_one_adder(a) and not values.takes_one_adder(b):
            widths = zip(sorted(map(values.width, (a, b))), _DSP_INPUT_BITS, strict=True)
            self._count(node, "mac" if all(w <= most for w, most in widths) else "mul", frame)
        elif name in ("add", "sub") and frame.summary.bound.get(node) == "dsp":
            self._count(node, "mac", frame)
        elif name.startswith("f"):
            self._count(node, name, frame)
        elif node.text in ("/", "%") and frame.pipelined and not values.is_power_of_two(b):
            text = f"{node.text} needs a divider, unless it is by a constant power of two"
            self.violations.add(node.breaks("pipeline", text))
        return result

    def _count(self, node: Node, name: str, frame: _Frame) -> None:
        if frame.summary.bound.get(node) != "fabric":
            frame.built.operators[name] += 1

    def _index(self, node: Node, frame: _Frame) -> Value:
        array, index = node.children
        self._run(array, frame)
        if isinstance(self._value(index, frame), Unknown) and frame.pipelined and _picks_bank(node):
            text = "the last index picks a bank, so it must be constant once loops are unrolled"
            self.violations.add(node.breaks("pipeline", text))
        return values.unknown(node.type)

    def _choice(self, node: Node, frame: _Frame) -> Value:
        arms = self._arms(node, frame)
        return values.either([self._value(arm, frame) for arm in arms if arm], node.type)

    def _arms(self, node: Node, frame: _Frame) -> list[Node | None]:
        """Those that may be taken. None is a missing else."""
        condition, arms = self._value(node.children[0], frame), [*node.children[1:], None][:2]
        return arms if isinstance(condition, Unknown) else [arms[not condition]]

    def _call(self, node: Node, frame: _Frame) -> Value:
        assert node.function
        arguments = tuple([self._value(argument, frame) for argument in node.children])
        if node.function.from_library:
            if (name := operator_of(node)) and isinstance(arguments[0], Unknown):
                self._count(node, name, frame)
            return values.unknown(node.type)
        returned, built = self.instance(node.function, arguments, frame.pipelined)
        frame.built.add(built)
        return values.either(returned, node.type)

    def _run(self, node: Node, frame: _Frame) -> Exit:
        if node.kind in self._statements:
            return self._statements[node.kind](node, frame)
        if node.kind in _EXITS:
            frame.returned += [self._value(child, frame) for child in node.children]
            return node.kind
        if node in frame.summary.costly:
            self._value(node, frame)
        return None

    def _block(self, node: Node, frame: _Frame, first: int = 0) -> Exit:
        for statement in node.children[first:]:
            if leaves := self._run(statement, frame):
                return leaves
        return None

    def _declare(self, node: Node, frame: _Frame) -> Exit:
        assert node.variable
        if node.variable in frame.summary.changed or not node.type.is_number:
            return self._block(node, frame)
        for initial in node.children:
            frame.known[node.variable] = self._value(initial, frame)
        return None

    def _if(self, node: Node, frame: _Frame) -> Exit:
        exits = {self._run(arm, frame) if arm else None for arm in self._arms(node, frame)}
        return exits.pop() if len(exits) == 1 else None

    def _switch(self, node: Node, frame: _Frame) -> Exit:
        selector, body = self._value(node.children[0], frame), node.children[1]
        if isinstance(selector, Unknown):
            for statement in body.children:
                self._run(statement, frame)
            return None
        starts = {}
        for index, statement in enumerate(body.children):
            while statement.kind is Kind.CASE:
                starts[statement.value], statement = index, statement.children[0]
        self._block(body, frame, starts.get(selector, starts.get(None, len(body.children))))
        return None

    def _loop(self, loop: Node, frame: _Frame) -> Exit:
        *head, body = loop.children
        unroll = body.turns_on("unroll")
        factor = unroll.operand("factor") if unroll else None
        if frame.pipelined or (unroll and not factor):
            if self._unroll(loop, frame):
                return None
            where = "inside a pipeline" if frame.pipelined else "that is unrolled"
            self.violations.add(loop.breaks("pipeline", f"a loop {where} needs constant bounds"))
        outer = frame.pipelined
        for part in head:  # a pipelined loop tests and steps in its pipeline
            self._run(part, frame)
            frame.pipelined = outer or bool(body.turns_on("pipeline"))
        frame.pipelined = outer
        for _ in range(int(factor.value or 1) if factor else 1):
            self._body(body, frame)
        return None

    def _unroll(self, loop: Node, frame: _Frame) -> bool:
        if loop.kind is not Kind.FOR:
            return False
        start, condition, step, body = loop.children
        counters = {n.variable: n.children[0] for n in start.walk() if n.variable and n.children}
        if loop in frame.summary.irregular:
            return False
        frame.known |= {counter: self._value(first, frame) for counter, first in counters.items()}
        for _ in range(_MOST_ITERATIONS):
            goes_on = self._value(condition, frame)
            if goes_on != 1 or self._body(body, frame) in (Kind.BREAK, Kind.RETURN):
                break
            self._value(step, frame)
        else:
            goes_on = values.unknown(condition.type)
        for counter in counters:
            del frame.known[counter]
        return not isinstance(goes_on, Unknown)

    def _body(self, body: Node, frame: _Frame) -> Exit:
        """Of a loop or a function, either of which may be a pipeline."""
        if frame.pipelined or not (pragma := body.turns_on("pipeline")):
            return self._run(body, frame)
        inner = _Frame(frame.summary, True, frame.known, frame.returned)
        leaves = self._run(body, inner)
        if inner.built.operators.keys() - {"mul"}:  # a wide multiplier serves addresses
            inner.built.units[pragma.locate()] += 1
        frame.built.add(inner.built)
        return leaves
