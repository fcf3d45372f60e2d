"""Clusters, plans and profiles past the stated limits are refused before any work."""

import json

import pytest

import bapipe_hls as bp
from bapipe_hls._cluster.cluster_spec import parse_cluster
from bapipe_hls._planner.plan import contents_of

DEVICE = '[[devices]]\nkind = "v100"\n'
REGIONS = "".join(f"\n{name} = {[9999] * 17}" for name in ("lut", "dsp", "bram36", "uram"))
FILES = {
    "a long key": ("a" + ".a" * 30_000 + " = 1", "Line 1 has a key of more than 32 dotted"),
    "a quoted one": ("#\n[a" + """ . 'a'."\\"".b""" * 9_000 + "]", "Line 2 has a key of more"),
    "deep arrays": ("a = " + "[" * 50_000, "nested too deeply"),
    "deep tables": ("a = " + "{a = " * 30_000, "nested too deeply"),
    "a long number": (DEVICE + "count = " + "9" * 9_000, "not valid TOML"),
    "a large number": ('base = "u50"\n[clock]\nmhz = 1' + "0" * 400, "clock.mhz: Input should be"),
    "a large file": ("#" * 300_000, "the limit is 262,144"),
    "a large count": (DEVICE + "count = 1_000_000_000_000", "1,000,000,000,000 devices"),
    "many entries": (DEVICE * 257, "257 devices, and the limit is 256"),
    "many regions": ('base = "u50"\n[regions]' + REGIONS, "at most 16 items"),
    "itself as a board": ('[[devices]]\nkind = "file.toml"', "Unknown key 'devices'"),
    "itself as its base": ('base = "file.toml"', "Unknown board 'file.toml'"),
}


@pytest.mark.parametrize(
    ("cluster", "cause"),
    [
        ("1024xv100", "1,024 devices, and the limit is 256"),
        ("200xv100+200xv100", "400 devices"),
        ("65xu250", "260 die regions"),
        pytest.param("v100+" * 10**6 + "v100", "1,000,001 parts", id="a long sum"),
    ],
)
def test_chains(cluster, cause):
    with pytest.raises(bp.InputError, match=cause):
        parse_cluster(cluster)


@pytest.mark.parametrize("name", FILES)
def test_files(name, tmp_path):
    (tmp_path / "file.toml").write_text(FILES[name][0])
    with pytest.raises(bp.InputError, match=FILES[name][1]):
        parse_cluster(tmp_path / "file.toml")


def test_an_endless_cluster_file(tmp_path):
    (tmp_path / "file.toml").symlink_to("/dev/zero")
    with pytest.raises(bp.InputError, match="limit of 262,144 bytes"):
        parse_cluster(tmp_path / "file.toml")


def test_the_largest_cluster_is_planned(mlp_file):
    plan = bp.plan(bp.load(mlp_file), "256xv100", batch=256, stages=256, schedule="dp")
    assert [x.micro_batches for x in bp.simulate(plan).stages] == [1] * 256


def test_a_step_too_long_to_simulate(mlp_file):
    with pytest.raises(bp.InputError, match="at most 262,144, and 65 x 4,096"):
        bp.plan(bp.load(mlp_file), "65xv100", batch=4096, micro_batches=4096, stages=65)


def test_stored_plans(mlp_file, tmp_path):
    path = tmp_path / "plan.json"
    bp.plan(bp.load(mlp_file), "2xv100", batch=4096, micro_batches=2, stages=2).save(path)
    stored = json.loads(path.read_text())

    def opened(**changes):
        path.write_text(json.dumps(stored | changes))
        return bp.load_plan(path)

    assert len(contents_of(opened(cluster="1024xv100")).execution.cluster.devices) == 1024
    with pytest.raises(bp.InputError, match="999,999,999 devices"):
        opened(cluster="999999999xv100")
    with pytest.raises(bp.InputError, match="at most 4096 items"):
        opened(stages=stored["stages"] * 3000)
    for key in ("links", "runners_up", "profile"):
        with pytest.raises(bp.InputError, match=f"{key}: List should have at most 4096 items"):
            opened(**{key: [0] * 5000})
    with pytest.raises(bp.InputError, match="at most 65,536 patterns"):
        opened(freeze=["*"] * 70_000)
    with pytest.raises(bp.InputError, match="at most 262,144"):
        opened(stages=stored["stages"] * 50, micro_batches=4096)


@pytest.mark.parametrize(("item", "count"), [("0", 2**20 + 1), ("{}", 2**18), ("[[[[]]]]", 2**16)])
def test_plans_and_profiles_of_too_many_values(item, count, mlp_file, tmp_path):
    path = tmp_path / "large.json"
    path.write_text(f"[{','.join([item] * count)}]")
    with pytest.raises(bp.InputError, match="a plan has at most 1,048,576 values"):
        bp.load_plan(path)
    with pytest.raises(bp.InputError, match="a profile has at most 1,048,576 values"):
        bp.plan(bp.load(mlp_file), "cpu", batch=4, profile=path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch": 2**24 + 1}, "at most 16,777,216"),
        ({"batch": 2**20, "micro_batches": 2**20}, "at most 4,096 micro-batches"),
    ],
)
def test_a_huge_step(options, cause, mlp_file):
    with pytest.raises(bp.InputError, match=cause):
        bp.plan(bp.load(mlp_file), "zcu104", **options)


def test_a_long_pipedream_profile(tmp_path):
    (tmp_path / "graph.txt").write_text("a -- b\n" * 100_001)
    with pytest.raises(bp.InputError, match="at most 100,000 lines"):
        bp.plan(bp.load(tmp_path / "graph.txt"), "v100", batch=1)
