"""Runs the compiler pass by pass, with the verifier after each."""

from bapipe_hls._fpga.compile import each_pass
from bapipe_hls._fpga.shape import EngineShape
from bapipe_hls._fpga.stage import PassSchedule, Run
from bapipe_hls._fpga.verifier import verify_result
from bapipe_hls._recipe.recipe import Recipe


def verified(steps, watch=None):
    """Each pass's result, by its name. `watch` sees each before the next pass runs."""
    results = {}
    for name, result in steps:
        results[name] = result
        verify_result(result, results)
        if watch:
            watch(name, result)
    return results


def verified_passes(graph, watch=None, loss="mse", precision="fp32", optimizer="sgd", **options):
    """For two samples a micro-batch, on a small engine with four values to a word."""
    if "layers" in options or "passes" in options:  # of the stage's only run
        layers = options.pop("layers", range(len(graph.layers)))
        options["runs"] = [Run(layers, options.pop("passes", PassSchedule(1)))]
    recipe = Recipe(8, precision=precision, optimizer=optimizer, loss=loss)
    shape = EngineShape(recipe.number_format, 4, 8, 4, 4, beat_lanes=2)
    return verified(each_pass(graph, recipe, 2, shape, **options), watch)


def verify_like(program):
    """Compiles a planned stage again, and verifies each pass."""
    stage, network = program.layout, program.layout.network
    steps = each_pass(
        network.graph,
        network.recipe,
        network.samples,
        program.shape,
        band_values=network.tier.band_values,
        state_in_dram=network.tier.holds_state,
        window_values=network.tier.window_values,
        runs=stage.runs,
        paged=len(stage.paging.paged),
        gradient_values=stage.gradient_values,
    )
    return verified(steps)
