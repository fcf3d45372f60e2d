"""Stands in for v++, xclbinutil and emconfigutil, with the options that UG1393 gives them.

An .xo here lists its kernel's ports, from the interface pragmas. Linking checks against those.
"""

import argparse
import json
import os
import re
import shutil
import sys
from pathlib import Path

ROUTED = """| Design State : Routed
1. System Utilization
+----------+---------------+--------------+--------------+--------------+-------------+-----------+
| Name     | LUT           | LUTAsMem     | REG          | BRAM         | URAM        | DSP       |
+----------+---------------+--------------+--------------+--------------+-------------+-----------+
| Platform | 9999 [ 9.19%] |   9 [ 2.38%] | 99 [  7.85%] | 99 [  9.77%] | 0 [  0.00%] | 4 [ 0.0%] |
"""
ROW = "| {} | 1000 [ 1.36%] | 17 [ 3.04%] | 12 [ 5.34%] | 6 [ 3.46%] | 3 [ 0.31%] | 48 [ 5.3%] |\n"


def parse(*options, flags=(), repeated=(), files=0):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for option in options:
        parser.add_argument(option, required=True)
    for flag in flags:
        parser.add_argument(flag, action="store_true")
    for option in repeated:
        parser.add_argument(option, action="append", default=[])
    if files:
        parser.add_argument("files", nargs=files, type=Path)
    return vars(parser.parse_args(sys.argv[2:]))


COMMON = ("--target", "--platform", "--temp_dir", "--output")


def compile_kernel():
    given = parse(*COMMON, "--kernel", "--hls.clock", flags=("--compile", "--save-temps"), files=1)
    top, source = given["kernel"], given["files"][0].read_text()
    assert f"void {top}(" in source
    assert re.fullmatch(rf"\d{{8,9}}:{top}", given["hls.clock"])
    reports = Path(given["temp_dir"], top, top, top, "solution/syn/report")
    reports.mkdir(parents=True, exist_ok=True)
    fakes = Path(os.environ["FAKE_REPORTS"])
    for report in (*fakes.glob("TOP*"), *fakes.glob(f"{top}_csynth.*")):
        shutil.copy(report, reports / report.name.replace("TOP", top))
    ports = {x: re.findall(rf"mode={x} .*?port=(\w+)", source) for x in ("m_axi", "axis")}
    Path(given["output"]).write_text(json.dumps({top: ports}))


def link():
    flags, repeated = ("--link", "--save-temps"), ("--config", "--vivado.prop")
    given = parse(*COMMON, flags=flags, repeated=repeated, files="+")
    kernels = {k: x for path in given["files"] for k, x in json.loads(path.read_text()).items()}
    lines = "".join(Path(name).read_text() for name in given["config"])
    units = {}
    for kernel, count, names in re.findall(r"^nk=(\w+):(\d+):(.*)", lines, re.M):
        assert len(names.split(",")) == int(count)
        units |= dict.fromkeys(names.split(","), kernels[kernel])
    streams = re.findall(r"^stream_connect=([\w.]+):([\w.]+):\d+$", lines, re.M)
    for kind, named in (
        ("m_axi", re.findall(r"^sp=([\w.]+):", lines, re.M)),
        ("axis", [end for stream in streams for end in stream]),
    ):
        ports = [f"{unit}.{port}" for unit in units for port in units[unit][kind]]
        assert sorted(named) == sorted(ports), (named, ports)
    print(os.environ.get("FAKE_LINK_SAYS", ""))
    Path(given["temp_dir"]).mkdir(parents=True, exist_ok=True)
    Path(given["output"]).write_text(json.dumps(given, default=str) + "\n")
    if given["target"] == "hw":
        report = Path(given["temp_dir"], "reports/link/imp/impl_1_kernel_util_routed.rpt")
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_text(ROUTED + "".join(map(ROW.format, kernels)))


def xclbinutil():
    given = parse("--input", "--output", "--add-section", flags=("--force",))
    section, form, path = given["add_section"].split(":")
    assert (section, form) == ("USER_METADATA", "RAW")
    with Path(given["output"]).open("w" if given["force"] else "x") as output:
        output.write(Path(given["input"]).read_text() + Path(path).read_text())


def emconfigutil():
    given = parse("--platform", "--nd", "--od")
    Path(given["od"]).mkdir(exist_ok=True)
    Path(given["od"], "emconfig.json").write_text(json.dumps(given))


if __name__ == "__main__":
    vpp = link if "--link" in sys.argv else compile_kernel
    {"v++": vpp, "xclbinutil": xclbinutil, "emconfigutil": emconfigutil}[sys.argv[1]]()
