"""Finds the user's build of AuroraFlow's kernels."""

import re
from dataclasses import dataclass
from pathlib import Path

from bapipe_hls._errors import InputError

_PLACEHOLDER = Path("/path/to/AuroraFlow")  # for commands that are only shown
_ADVICE = (
    "Get github.com/pc2/AuroraFlow, run `make aurora_{target} PART=... PLATFORM={platform}` in it "
    "with your card's part, and pass its folder as --aurora."
)


@dataclass(frozen=True)
class AuroraBuild:
    folder: Path | None  # its checkout, or the folder that it was built into

    def kernel(self, port: int, target: str) -> Path:
        name = f"aurora_flow_{target}_{port}.xo"
        return self._first(f"build/{name}", name)

    @property
    def _pipes(self) -> Path:
        """The C source that stands in for a cable in emulation."""
        return self._first("rtl/aurora_flow_dpi.c", "../rtl/aurora_flow_dpi.c")

    def emulation_options(self) -> list[str]:
        return [
            "--vivado.prop",
            f"fileset.sim_1.{{xsim.compile.xsc.more_options}}={{{self._pipes}}}",
        ]

    def check(self, ports: list[int], target: str, platform: str | None) -> None:
        advice = _ADVICE.format(target=target, platform=platform)
        if self.folder is None:
            raise InputError(f"The boards of this project talk through Aurora links. {advice}")
        needed = [self.kernel(port, target) for port in ports] + [self._pipes] * (target != "hw")
        for path in needed:
            if not path.is_file():
                raise InputError(f"--aurora: there is no {path}. {advice}")
            if re.search(r"[^\w/.+@-]", str(path)):  # v++ passes paths on through Tcl and a shell
                raise InputError(
                    f"--aurora: v++ cannot take the path {path}. Move AuroraFlow to one without "
                    "spaces or punctuation."
                )

    def _first(self, *names: str) -> Path:
        paths = [(self.folder or _PLACEHOLDER).absolute() / name for name in names]
        return next(filter(Path.is_file, paths), paths[0])
