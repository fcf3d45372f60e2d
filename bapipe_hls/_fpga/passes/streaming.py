"""Streams a paged matrix past the few rows that it multiplies, as an LSTM's step has.

The matrix's strips become the bands of the product's own phase. So the reader fetches one while the
array works on the last, and the window holds only a strip. The rows and the sums wait on chip.
"""

from dataclasses import replace

from bapipe_hls._fpga.network import Network
from bapipe_hls._fpga.passes.pieces import nested, scratch_like
from bapipe_hls._fpga.tasks import Phase, Task, block_of
from bapipe_hls._ir.primitive import Access, Bands, Index, Op, Primitive, whole
from bapipe_hls._ir.products import roles_of
from bapipe_hls._ir.views import Buffer, Home, View, round_up

_STRIP_WORDS = 2  # in height. The array waits for the first strip, and a tile is often as high.
_FEWEST_STRIPS = 2


def strip_of(master: Buffer, network: Network) -> int | None:
    """The rows in each strip of a weight, if it can be streamed."""
    tier, lanes = network.tier, network.lanes
    if not master.tiled or tier.is_lean or not network.recipe.number_format.shares_exponents:
        return None
    matrices, rows, columns = master.tiled
    strip = _STRIP_WORDS * lanes
    fits = strip * round_up(columns, lanes) <= (tier.band_values or 0)
    divides = rows % strip == 0 and rows >= _FEWEST_STRIPS * strip
    return strip if matrices == 1 and fits and divides else None


def streamed(task: Task, network: Network) -> tuple[Phase, ...]:
    """The phases of a product whose weights are paged, or none if those cannot be streamed."""
    p, lanes, room = task.primitive, network.lanes, network.tier.band_values or 0
    if p.op is not Op.PRODUCT or p.adds_to_out or p.bands.loops or p.edges:
        return ()
    roles = roles_of(p)
    held, master = roles.held, roles.held.buffer
    if not (strip := strip_of(master, network)) or held.address.offset or not master.tiled:
        return ()
    _, rows, columns = master.tiled
    pitch = round_up(columns, lanes)
    loops = {(p.extents[i], step): i for i, step in held.address.terms if p.extents[i] > 1}
    if loops.keys() != {(rows, pitch), (columns, 1)}:
        return ()

    def copy(out: Access, source: Access | None, note: str = "") -> Task:
        operands, extents = (source, 1.0) if source else (), p.extents_of(out.loops)
        note = f"{p.note}: {note}"
        return Task(
            task.owner,
            replace(p, op=Op.MULTIPLY_ADD, extents=extents, out=out, operands=operands, note=note),
        )

    source, sums = roles.streamed, _for_one_step(p.out, p, Home.WINDOW, lanes)
    before = [copy(sums, roles.bias, "start the sums")]
    if network.tier.holds(source.buffer):
        source = _for_one_step(source, p, Home.PASSING, lanes)
        before.insert(0, copy(source, roles.streamed, "fetch the rows"))
    after = replace(copy(p.out, sums, "finish the sums"), rectifies=task.rectifies)

    window = Buffer(strip * pitch, Home.WINDOW, (1, strip, columns))
    adding = replace(p, out=sums, operands=(source, held), adds_to_out=True)
    adding, outer = nested(adding, loops[rows, pitch], strip, lanes)
    source, held = adding.inputs
    operands = (source, held.substituted({outer: Index()}).over(window))
    adding = replace(adding, operands=operands, bands=Bands((outer,), room))

    shape = (1, rows // strip, strip, columns)
    strips = View(master, shape, (0, strip * pitch, pitch, 1), 3)
    out = whole(View(window, shape, (0, 0, pitch, 1), 3))
    packing = Primitive(
        Op.QUANTISE, shape, out, (whole(strips),), "quantise weights", bands=Bands((1,), room)
    )
    both = Phase((Task(task.owner, packing), Task(task.owner, adding)), adding.band_counts)
    return (*block_of(before).phases, both, *block_of([after]).phases)


def _for_one_step(x: Access, p: Primitive, home: Home, lanes: int) -> Access:
    """A place on chip for what `x` reaches, which every step of a scan reuses."""
    view, indices = scratch_like(x, p.inner_extents, lanes)
    steps = [index.loop is not None and index.loop == p.rounds[0] for index in indices]
    shape = tuple(p.extents[i.loop] if i.loop is not None else 1 for i in indices)
    strides = tuple(0 if is_step else x for is_step, x in zip(steps, view.strides, strict=True))
    return Access(View(Buffer(view.buffer.size, home), shape, strides, view.lane), indices)
