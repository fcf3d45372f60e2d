"""Alveo cards: Debian's own XRT, over the test driver."""

import json
import os
import re
import shutil
import signal
import struct
import sys
from contextlib import ExitStack, closing

import numpy as np
import pytest

import bapipe_hls as bp
from bapipe_hls._backends.boards.bitstreams import bitstream_path
from bapipe_hls._backends.boards.rigs.rehearsal import write_rehearsal
from bapipe_hls._backends.boards.rigs.xrt import has_xrt
from bapipe_hls._executor.backend import Options
from bapipe_hls._planner.plan import design_of
from bapipe_hls._verify.on_boards import verify_on_boards
from bapipe_host import xrt
from bapipe_host.board import BoardStage
from bapipe_host.stage import DeviceError, StageDriver
from bapipe_host.xclbin import CLOCK, DATA_CLOCK, MAGIC, read_xclbin
from support import placements, rehearsals
from support.autograd import random_data
from support.designs import forced_plan
from support.graphs import mlp_data
from support.marks import slow
from support.rehearsals import FAULT_SECONDS, assert_as_emulated, demo_plan, train_arguments
from support.runs import Run, edit_plan, free_port, wait_until

pytestmark = pytest.mark.xdist_group("rigs")
# glibc then overwrites all that is freed, so that a later use of it crashes every time.
SPOILING_FREED_MEMORY = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


@pytest.fixture(scope="module")
def cards(demo, require, tmp_path_factory):
    """Two cards that talk through the host. The fixture also makes the driver this process's."""
    require(has_xrt(), "XRT 2.13 is not installed; scripts/rigs does that")
    folder = tmp_path_factory.mktemp("cards")
    rehearsals.rehearsed(edit_plan(demo / "plan.json", folder / "plan.json"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XILINX_XRT", str(folder / "rig/xrt"))
        yield folder


@pytest.fixture(scope="module")
def streamed(demo, cards, tmp_path_factory):
    """Both stages on one card, in SLRs of their own."""
    folder = tmp_path_factory.mktemp("streamed")
    demo_plan(demo, folder, schedule="1f1b-as", cluster="u250")
    stages = rehearsals.manifest_of_file(folder / "plan.json").stages
    assert [(x.board, len(x.receivers)) for x in stages] == [(0, 1), (0, 1)]
    return rehearsals.rehearsed(folder / "plan.json")


def test_two_cards_train_as_the_emulation_does(demo, cards, emulated, tmp_path):
    run = Run(tmp_path, f"{train_arguments(demo, cards, 'xrt')} --trace trace.json")
    run.end()
    assert_as_emulated(run, tmp_path, emulated)
    rehearsals.assert_traced(tmp_path, cards / "plan.json")


def test_a_stream_schedule_across_the_slrs_of_one_card(demo, streamed, emulated, tmp_path):
    run = Run(tmp_path, train_arguments(demo, streamed, "xrt"))
    run.end()
    assert_as_emulated(run, tmp_path, emulated)


def placed(name, folder, **options):
    """The module, and its plan, whose rig is in the folder."""
    module, model = placements.exported()
    plan = placements.plan_for(model, name, **options)
    write_rehearsal(plan, folder / "rig", None)
    return module, plan


@pytest.mark.usefixtures("cards")
@pytest.mark.parametrize("name", ["2+1", "interleaved", "zb-v", *slow("2x2")])
def test_replicas_and_two_runs_in_a_stage_match_torch(name, tmp_path):
    module, plan = placed(name, tmp_path)
    options = {"lr": placements.RATE, "clip_norm": placements.CLIP, "build": tmp_path / "rig"}
    with bp.Trainer(plan, "xrt", trace=True, **options) as trainer:
        placements.assert_trains_like_torch(trainer, module, (plan.batch, 11, plan.batch))
        trainer.step(*random_data(module, placements.SHAPE, plan.batch))
        measured = trainer._run.backend.events()

    def work(events):
        return {
            (x.name, x.stage, x.run, x.micro_batch) for x in events if x.sender in (None, x.stage)
        }

    assert work(measured) == work(design_of(plan).events)


@pytest.mark.usefixtures("cards")
def test_a_v_verifies_on_a_card(tmp_path):
    _, plan = placed("zb-v", tmp_path)
    result = verify_on_boards(plan, "xrt", Options(tmp_path / "rig"))
    assert result.ok, result
    timed = result.stages[0].actions.keys()
    assert {"forward of run 0", "weights of run 3", "store_shared of run 0", "load_shared"} < timed


def training_command(name, folder, **options):
    """It ends its first epoch with a short batch."""
    module, plan = placed(name, folder, **options)
    x, y = random_data(module, placements.SHAPE, plan.batch + 11)
    np.savez(folder / "data.npz", x=x, y=y)
    bp.generate(plan, folder / "hw")
    return "train hw/plan.json --data data.npz --eval data.npz --lr 0.05 --steps 3 --clip-norm 0.5"


@pytest.mark.slow
@pytest.mark.usefixtures("cards")
@pytest.mark.parametrize(
    ("name", "options"),
    [("2x2", {}), ("3+2", {}), ("zb-v", {"cluster": "2xu250", "places": [2, 6]})],
)
def test_any_placement_in_two_torchrun_processes(name, options, tmp_path):
    given = training_command(name, tmp_path, **options)
    Run(tmp_path, f"{given} -o emu.onnx").end()
    on_cards = f"{given} -o xrt.onnx --backend xrt --build rig"
    Run(tmp_path, on_cards, torchrun(), GLOO_SOCKET_IFNAME="lo").end()
    assert (tmp_path / "xrt.onnx").read_bytes() == (tmp_path / "emu.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.usefixtures("cards")
@pytest.mark.parametrize("stuck", ["stage_1:5", "stage_1_activations:3"])
def test_a_stuck_unit_ends_a_step_whose_links_carry_two_kinds(stuck, tmp_path):
    given = f"{training_command('zb-v', tmp_path)} --backend xrt --build rig --timeout 2"
    said = Run(tmp_path, given, BAPIPE_RIG_STUCK=stuck).end(status=1)
    assert "The kernel did not finish" in said


def test_each_unit_has_slot_bits_of_its_own_and_shares_its_stages_buffer(streamed):
    """As from XRT 2.15 on. The receiver writes to a buffer that was made for the stage's kernel."""
    stage = rehearsals.manifest_of_file(streamed / "plan.json").stages[0]
    xclbin = read_xclbin(bitstream_path(streamed / "rig", 0, ".xclbin"))
    with closing(xrt.Card("8", xclbin)) as card:
        kernel, receiver = card.unit(stage.kernel), card.unit(stage.receivers[0].name)
        ours, theirs = (divmod(x._groups["buf_spill"], 2**16) for x in (kernel, receiver))
        assert (ours[0] != theirs[0], ours[1]) == (True, theirs[1])
        receiver.set(buf_spill=kernel.allocate("buf_spill", 16))


def test_an_argument_that_is_linked_to_no_memory(cards):
    """From XRT 2.15 on, its group id is not negative."""
    xclbin = read_xclbin(bitstream_path(cards / "rig", 0, ".xclbin"))
    xclbin.units["stage_0"].arguments["buf_in"] = xclbin.units["stage_0"].arguments["seed"]
    with closing(xrt.Card("8", xclbin)) as card:
        unit = card.unit("stage_0")
        with pytest.raises(DeviceError, match="has no usable argument buf_in"):
            unit.allocate("buf_in", 16)


@pytest.fixture(scope="module")
def cabled(demo, cards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cabled")
    plan_file = demo_plan(demo, folder, schedule="fbp-as", cluster="2xu250", link="aurora")
    return rehearsals.rehearsed(edit_plan(plan_file, plan_file))


def test_a_rehearsal_as_advised_of_two_cabled_cards(demo, cabled, emulated, tmp_path):
    """Another XRT is first in the library path, as after its setup.sh, and must not be used."""
    addresses = ["0000:3b:00.1", "0000:d8:00.1"]
    plan_file = edit_plan(cabled / "plan.json", tmp_path / "plan.json", addresses=addresses)
    (tmp_path / "libxrt_coreutil.so.2").write_text("another XRT")
    environment = {"XILINX_XRT": "", "LD_LIBRARY_PATH": str(tmp_path)}
    run = rehearsals.as_rehearse_advises(demo, plan_file, tmp_path, **environment)
    run.end()
    assert_as_emulated(run, tmp_path, emulated)


def test_an_aurora_channel_that_never_comes_up(cabled, monkeypatch):
    monkeypatch.setenv("BAPIPE_RIG_CABLES", "out")
    said = "Stage 0 on u250 #0: .* QSFP port 1 of card 0 did not come up .* 0x010f.* its cable"
    with pytest.raises(bp.InputError, match=said):
        bp.Trainer(bp.load_plan(cabled / "plan.json"), "xrt", lr=1, build=cabled / "rig", timeout=1)


@pytest.mark.parametrize(("fault", "said"), [("noisy", "had a bit error"), ("out", "dropped")])
def test_an_aurora_fault_in_a_run_stops_it_before_the_update(
    demo, cabled, fault, said, monkeypatch
):
    (_, x), (_, y) = np.load(demo / "data.npz").items()
    with bp.Trainer(bp.load_plan(cabled / "plan.json"), "xrt", lr=1, build=cabled / "rig") as run:
        monkeypatch.setenv("BAPIPE_RIG_CABLES", fault)
        with pytest.raises(bp.RunError, match=f"QSFP port (1 of card 0|0 of card 1) has {said}"):
            run.step(x[:16], y[:16])
        assert run.steps == 0


def edited_build(cards, folder, old, new):
    """A copy of the rig's bitstreams, with a change in the second."""
    shutil.copytree(cards / "rig/bitstreams", folder / "bitstreams")
    path = bitstream_path(folder, 1, ".xclbin")
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    return folder


@pytest.fixture
def slowed(cards, tmp_path):
    """The linker has lowered the second card's clock. The driver has steps of 5 MHz."""
    old, new = (CLOCK.pack(mhz, DATA_CLOCK, b"DATA_CLK") for mhz in (300, 152))
    return edited_build(cards, tmp_path, old, new)


def test_training_at_a_lowered_clock_restates_the_rate(cards, slowed):
    with pytest.warns(UserWarning, match="u250 #1 runs at 150 MHz, where the plan has 300") as told:
        bp.Trainer(bp.load_plan(cards / "plan.json"), "xrt", lr=1, build=slowed).close()
    rates = re.search(r"rate is (\S+) samples/s, not (\S+)\.$", str(told.pop(UserWarning).message))
    now, planned = (float(x.replace(",", "")) for x in rates.groups())
    assert planned / 2 <= now < planned


def test_verify_models_each_card_at_its_loaded_clock(cards, slowed):
    found = rehearsals.verified(cards, "xrt", slowed)
    rehearsals.assert_verified_on_a_rig(found, cards, [300, 150])


def test_verify_sets_a_real_cards_times_beside_the_models(cards, monkeypatch):
    """The rig passes for real cards here, and holds each pass for a known time."""
    monkeypatch.setattr("bapipe_hls._backends.boards.cards.is_rehearsal", lambda _: False)
    monkeypatch.setenv("BAPIPE_RIG_PASS_SECONDS", "0.003")
    found = rehearsals.verified(cards, "xrt")
    assert not found["emulated"]
    assert found["step"]["measured_seconds"] >= 4 * 2 * 0.003
    for stage in found["stages"]:
        assert stage["actions"]["backward"]["measured_seconds"] >= 0.003
        assert stage["actions"]["backward"]["emulated_seconds"] is None
    shown = rehearsals.verify(cards, "xrt").stdout
    assert re.search(r"Modelled, ms +Measured, ms +Ratio", shown)
    assert re.search(r"1 +u250.* 300 +backward( +[\d.,]+){3}", shown)
    assert shown.endswith("Verified on the boards.\n")


def test_verify_finds_a_wrong_result(cards, monkeypatch):
    monkeypatch.setenv("BAPIPE_RIG_WRONG", "stage_0")
    rehearsals.assert_verify_fails(cards, "xrt")


def test_verify_refuses_the_bitstream_of_another_plan(cards, streamed):
    result = rehearsals.verify(cards, "xrt", streamed / "rig")
    assert isinstance(result.exception, bp.InputError)
    assert "is the wrong bitstream" in str(result.exception)


def test_a_card_is_programmed_once_in_every_run(cards, monkeypatch):
    """Even if it has that xclbin already. A second time would never finish."""
    monkeypatch.setattr("bapipe_hls._backends.boards.cards.START_SECONDS", 0)
    monkeypatch.setenv("BAPIPE_RIG_STUCK", "card_1_load:2")
    xclbin = read_xclbin(bitstream_path(cards / "rig", 0, ".xclbin"))
    bp.Trainer(bp.load_plan(cards / "plan.json"), "xrt", lr=1, build=cards / "rig").close()
    stage = rehearsals.manifest_of_file(cards / "plan.json").stages[0]
    for _ in range(2):
        with closing(xrt.Card("8", xclbin)) as card:
            driver = StageDriver(stage, BoardStage(stage, card, FAULT_SECONDS))
            left = driver.run("store")
            driver.run("load", np.full(left.size, 7, np.float32))
            assert (driver.run("store") == 7).all()
            assert not (left == 7).any()


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "dp", "shares": (2, 1)},
        {"schedule": "zb-h1", "cuts": [2], "band_values": 64, "state_in_dram": True, "paged": 1},
    ],
    ids=["replicas", "all in DRAM"],
)
def test_other_kinds_of_plan(cards, mlp_file, options, tmp_path):
    plan, (x, y), found = forced_plan(bp.load(mlp_file), 12, 4, **options), mlp_data(12), []
    write_rehearsal(plan, tmp_path)
    for backend in ("xrt", "emu"):
        with bp.Trainer(plan, backend, lr=0.1, build=tmp_path) as trainer:
            losses = [trainer.step(x[:count], y[:count]) for count in (12, 3, 12)]
            found.append((losses, trainer.predict(x).tolist()))
    assert found[0] == found[1]


def torchrun():
    return (
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "bapipe_hls"),
    )


def test_two_torchrun_processes(demo, cards, emulated, tmp_path):
    arguments = f"{train_arguments(demo, cards, 'xrt')} --trace trace.json --checkpoint saved"
    run = Run(tmp_path, arguments, torchrun(), GLOO_SOCKET_IFNAME="lo")
    run.end()
    assert_as_emulated(run, tmp_path, emulated)
    rehearsals.assert_traced(tmp_path, cards / "plan.json")


@pytest.mark.slow
def test_verify_in_two_torchrun_processes(cards, slowed, tmp_path):
    """The first process reports, and only the second has seen the slower card."""
    arguments = f"verify {cards}/plan.json --backend xrt --build {slowed} --json"
    (run := Run(tmp_path, arguments, torchrun(), GLOO_SOCKET_IFNAME="lo")).end()
    rehearsals.assert_verified_on_a_rig(json.loads(run.output), cards, [300, 150])


@pytest.mark.parametrize("rig", ["cards", "streamed"])
def test_a_second_run_on_the_same_loaded_cards_starts_clean(demo, rig, emulated, request):
    folder = request.getfixturevalue(rig)
    rehearsals.assert_starts_clean(demo, folder, "xrt", "open_cards", emulated)


def test_a_checkpoint_moves_to_other_backends_and_cuts(demo, cards, streamed, emulated, tmp_path):
    saving = {"checkpoint": tmp_path / "saved", "resume": True}
    for steps, folder, backend in ((2, cards, "xrt"), (3, cards, "emu"), (5, streamed, "xrt")):
        found = rehearsals.trained(demo, folder, backend, steps=steps, **saving)
    assert found == emulated


@pytest.mark.parametrize(
    ("environment", "status", "said"),
    [
        ({"XILINX_XRT": ""}, 2, "Stage 0 on u250 #0: XRT was not found.* Install XRT"),
        ({"XILINX_XRT": "."}, 2, "Stage 0 on u250 #0: .* no lib/libxrt_core.so.2. Install XRT"),
        ({"BAPIPE_RIG_CARDS": "1"}, 2, "Stage 1 on u250 #1: XRT finds no card 1. `xrt-smi examine"),
        (
            {"BAPIPE_RIG_STUCK": "stage_1:5"},
            1,
            r"Error: Stage 1 on u250 #1: The kernel did not finish 'forward'.* Reset card 1 with",
        ),
    ],
)
def test_a_fault_ends_the_run(demo, cards, environment, status, said, tmp_path):
    run = Run(tmp_path, train_arguments(demo, cards, "xrt"), **environment, **SPOILING_FREED_MEMORY)
    assert re.search(said, run.end(status, FAULT_SECONDS))
    assert not (tmp_path / "trained.onnx").exists()


@pytest.mark.parametrize(
    ("stuck", "status", "said"),
    [
        ("card_1_load:1", 2, "XRT did not program the card with .*board_1.xclbin within 2 s"),
        ("card_1_load:2", 2, "XRT did not open stage_1 within 2 s"),
        ("card_1_sync:2", 1, "A message was not copied to the board within 2 s"),
    ],
)
def test_a_call_into_xrt_that_never_returns(demo, cards, stuck, status, said, tmp_path):
    """The second xclbin is signed, so XRT is left to program its card twice."""
    signed = edited_build(cards, tmp_path, MAGIC + b"\xff" * 4, MAGIC + struct.pack("<i", 1))
    code = (
        "from bapipe_hls._backends.boards import cards; cards.START_SECONDS = 0; "
        "from bapipe_hls._cli.main import main; main()"
    )
    arguments = f"{train_arguments(demo, cards, 'xrt')} --build {signed} --timeout 2"
    run = Run(
        tmp_path,
        arguments,
        (sys.executable, "-c", code),
        BAPIPE_RIG_STUCK=stuck,
        **SPOILING_FREED_MEMORY,
    )
    errors = run.end(status, FAULT_SECONDS)
    assert re.search(rf"Error: Stage (\d) on u250 #\1: {said}. Reset card \1 with", errors)


def test_a_stuck_receiver_is_blamed_on_its_link(demo, streamed, tmp_path):
    arguments = f"{train_arguments(demo, streamed, 'xrt')} --timeout 3"
    errors = Run(tmp_path, arguments, BAPIPE_RIG_STUCK="stage_1_activations:1").end(
        1, FAULT_SECONDS
    )
    assert re.search(r"Stage (\d) on u250 #0: .* its stream link to stage (?!\1)\d\. Reset", errors)


def test_the_wrong_bitstream_ends_the_run(demo, cards, streamed, tmp_path):
    run = Run(tmp_path, f"{train_arguments(demo, cards, 'xrt')} --build {streamed}/rig")
    assert re.search("Stage 0 on u250 #0: .* wrong bitstream.* Run", run.end(2, FAULT_SECONDS))


def test_cards_go_by_their_addresses_and_take_one_run_at_a_time(demo, cards, tmp_path):
    def trainer(*addresses):
        path = edit_plan(demo / "plan.json", tmp_path / "plan.json", addresses=addresses)
        return bp.Trainer(bp.load_plan(path), "xrt", lr=1, build=cards / "rig")

    with pytest.raises(bp.InputError, match=r"Stage 1 on u250 #1: XRT finds no card 0000:3b:00\.1"):
        trainer("4", "0000:3b:00.1")
    with trainer("4", "5"), pytest.raises(bp.InputError, match=r"#1: Card 4 did not take.* using"):
        trainer("6", "4")
    trainer("6", "4").close()


@pytest.fixture
def hosts(demo, cards, tmp_path):
    """Starts two processes as the torchrun of each of two hosts would, with none to end them."""

    def start(options="", **environment):
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
        common |= {"GLOO_SOCKET_IFNAME": "lo", "BAPIPE_RIG_CARDS": "1"} | environment
        arguments = f"{train_arguments(demo, cards, 'xrt', 10**6)} {options}"
        return [runs.enter_context(Run(tmp_path, arguments, RANK=x, **common)) for x in "01"]

    with ExitStack() as runs:
        yield start


def test_a_host_that_dies_is_named_by_the_other(hosts, tmp_path):
    first, second = hosts("--checkpoint saved --checkpoint-every 1")
    wait_until((tmp_path / "saved/checkpoint.safetensors").exists)
    second.process.kill()
    errors = first.end(1, FAULT_SECONDS)
    assert "could not reach process 1 (Stage 1 on u250 #1). See what the other" in errors


def test_every_host_hears_of_a_stuck_kernel(hosts, tmp_path):
    runs = hosts(
        "--timeout 3 --checkpoint saved --checkpoint-every 1", BAPIPE_RIG_STUCK="stage_0:20"
    )
    wait_until((tmp_path / "saved/checkpoint.safetensors").exists)
    for run in runs:
        assert "Stage 0 on u250 #0: The kernel did not finish" in run.end(1, FAULT_SECONDS)


def test_a_signal_to_one_host_stops_both_and_saves(demo, cards, hosts, tmp_path):
    runs = hosts("--trace trace.json --checkpoint saved --checkpoint-every 1000000")
    wait_until((tmp_path / "trace.json").exists)
    os.kill(runs[1].process.pid, signal.SIGTERM)
    for run in runs:
        run.end(128 + signal.SIGTERM, FAULT_SECONDS)
    rehearsals.assert_saved_as_emulated(demo, cards, runs[0], tmp_path)


class TestTheDriverRefuses:
    """What a real card would take in silence. Each case changes one thing in a sound call."""

    @pytest.fixture
    def call(self, cards):
        stage = rehearsals.manifest_of_file(cards / "plan.json").stages[0]
        rows = {action.name: (row, action) for row, action in enumerate(stage.actions)}
        xclbin = read_xclbin(bitstream_path(cards / "rig", 0, ".xclbin"))
        with closing(xrt.Card("7", xclbin)) as card:
            unit, size = card.unit(stage.kernel), rows["load"][1].values_in
            dram = unit.allocate("buf_spill", max(1, stage.dram_values))
            buffers = {name: unit.allocate(name, size) for name in ("buf_in", "buf_out")}
            buffers["buf_in"].write(np.ones(size, np.float32))

            def call(name, **changes):
                sound = buffers | {"buf_fetch": dram, "buf_spill": dram, "seed": 0}
                unit.set(**sound | {"first_action": rows[name][0], "action_count": 1} | changes)
                unit.start()
                assert unit.wait(FAULT_SECONDS)

            call.unit, call.buffers, call.size = unit, buffers, size
            call("load")
            yield call

    @pytest.fixture
    def refused(self, call, capfd):
        def check(reason, name, **changes):
            with pytest.raises(DeviceError, match="run stage_0, which ended in state 5"):
                call(name, **changes)
            assert f"refuses a run of stage_0: {reason}." in capfd.readouterr().err

        return check

    def test_a_wrong_bank(self, call, refused):
        misplaced = call.unit.allocate("buf_spill", call.size)
        with pytest.raises(DeviceError, match="linked to another memory bank"):
            call("load", buf_in=misplaced)
        misplaced.bank = call.buffers["buf_in"].bank  # so that the host's own check lets it by
        refused("buf_in is in the wrong bank", "load", buf_in=misplaced)

    def test_a_missed_sync_to_the_card(self, call, refused):
        call.buffers["buf_in"]._host[-1] = 2
        refused("buf_in was not synced to the card", "load")

    def test_a_missed_sync_from_the_card(self, call, refused):
        call("store")
        refused("the last result in buf_out was not synced from the card", "store")
        call.buffers["buf_out"].read(stored := np.zeros(call.size, np.float32))
        assert (stored == 1).all()
        call("store")

    @pytest.mark.parametrize(("name", "argument"), [("load", "buf_in"), ("store", "buf_out")])
    def test_a_buffer_that_is_too_short(self, call, refused, name, argument):
        short = call.unit.allocate(argument, call.size - 1)
        refused(f"it would go out of the bounds of {argument}", name, **{argument: short})

    def test_an_action_past_the_table(self, refused):
        refused("it would go out of the bounds of its action table", "load", action_count=1000)
