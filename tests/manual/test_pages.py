"""The manual's commands and Python run, its TOML opens, and its links lead somewhere.

Every page starts from the files and variables that the tutorial leaves.
"""

import os
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command
from typer.testing import CliRunner

from bapipe_hls._cli.main import app
from bapipe_hls._cluster.cluster_spec import parse_cluster
from support.graphs import run_onnxruntime

pytestmark = [pytest.mark.xdist_group("manual"), pytest.mark.filterwarnings("ignore")]

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [ROOT / "README.md", *sorted(TUTORIAL.parent.glob("*.md"))]
COMMANDS = get_command(app).commands
# These need AMD's tools, boards or several hosts, so only their arguments are checked here.
# tests/vitis, tests/backends/boards and tests/backends/torch run their like.
ELSEWHERE = re.compile(r"^torchrun |^bapipe (build|rehearse) |--backend (xrt|pynq)")


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_command(line):
    words = shlex.split(line, comments=True)
    start = next((i for i, x in enumerate(words) if x in ("bapipe", "bapipe_hls")), None)
    if start is not None and ELSEWHERE.search(line):
        COMMANDS[words[start + 1]].make_context("bapipe", words[start + 2 :])
    elif start is not None:
        briefly = ["--seconds", "0"] * (words[start + 1] == "profile")
        result = CliRunner().invoke(app, words[start + 1 :] + briefly, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"
    elif words and words[0].startswith("scripts/"):
        assert os.access(ROOT / words[0], os.X_OK)


def run_page(page, folder, variables):
    with chdir(folder):
        Path("carrier.toml").write_text('base = "zcu104"')
        for language, text in blocks(page):
            if language == "python":
                exec(compile(text, page.name, "exec"), variables)
            elif language == "toml":
                Path("shown.toml").write_text(text)
                parse_cluster("shown.toml" if "[[devices]]" in text else "2xshown.toml")
            elif language == "sh":
                for line in text.replace("\\\n", " ").splitlines():
                    run_command(line)


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    folder, variables = tmp_path_factory.mktemp("tutorial"), {}
    run_page(TUTORIAL, folder, variables)
    return folder, variables


def test_the_tutorial_does_what_it_says(tutorial):
    folder, data = tutorial[0], np.load(tutorial[0] / "test.npz")
    scores = [run_onnxruntime(folder / "trained.onnx", x) for x in np.split(data["x"], 128)]
    assert np.mean(np.concatenate(scores).argmax(1) == data["y"]) > 0.95
    assert (folder / "hw" / "stage_1" / "stage_1.cpp").is_file()


@pytest.mark.parametrize(
    "page", [x for x in PAGES if blocks(x) and x != TUTORIAL], ids=lambda page: page.name
)
def test_a_page_runs(page, tutorial, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    run_page(page, shutil.copytree(tutorial[0], tmp_path / "work"), dict(tutorial[1]))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    for command, rest in re.findall(r"`bapipe\s(\w+)([^`]*)`", text):
        known = {x for option in COMMANDS[command].params for x in option.opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= known, command


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\((docs/.*?)\)", PAGES[0].read_text(), re.MULTILINE))
    assert listed == {f"docs/{page.name}" for page in PAGES[1:]}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_parses_and_the_manual_has_every_option(name):
    command = COMMANDS[name]
    [example] = re.findall(rf"Example: bapipe {name}(.*)", command.help)
    command.make_context("bapipe", example.split())
    manual = "".join(page.read_text() for page in PAGES)
    for option in (x for x in command.params if x.param_type_name == "option"):
        assert option.help
        assert any(x in manual for x in (*option.opts, *option.secondary_opts)), option.opts
