"""Only `verify` needs libclang."""

import subprocess
import sys

import bapipe_hls as bp

WITHOUT = (
    "import runpy, sys; sys.modules['clang'] = None; "
    "runpy.run_module('bapipe_hls', run_name='__main__')"
)


def test_other_commands_run_without_it_and_verify_asks_for_it(mlp_file, tmp_path):
    def bapipe(*arguments):
        command = [sys.executable, "-c", WITHOUT, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    bp.plan(bp.load(mlp_file), "zcu104", batch=4, stages=1).save(tmp_path / "plan.json")
    report = bapipe("report", "plan.json", "-o", "report.html")
    assert report.returncode == 0, report.stderr
    refused = bapipe("verify", "plan.json")
    assert refused.returncode == 2
    assert "pip install libclang" in " ".join(refused.stderr.split())
