import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import bapipe_hls as bp

ROOT = Path(__file__).parents[1]
SHIPPED = {
    "bapipe_hls/": "bapipe_hls/",
    "boards/": "bapipe_hls/boards/",
    "templates/": "bapipe_hls/templates/",
    "host/": "",
}


def test_the_public_names():
    assert sorted(bp._MODULES) == bp.__all__
    assert all(getattr(bp, name).__doc__ for name in bp.__all__)


def test_the_quick_tests_touch_every_package():
    listed = {line.split("/")[1] for line in (ROOT / "tests" / "quick.txt").read_text().split()}
    packages = {path.parent.name[1:] for path in ROOT.glob("bapipe_hls/*/__init__.py")}
    assert packages - listed == {"demo", "graph"}  # which cli and frontend test


def test_the_wheel_has_every_tracked_source_file(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    for name in tracked:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        found = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert found == {
        target + name.removeprefix(source)
        for name in tracked
        for source, target in SHIPPED.items()
        if name.startswith(source)
    }
