"""Fills in the report's template."""

import base64
import hashlib
from importlib import resources

import jinja2
from markupsafe import Markup

import bapipe_hls
from bapipe_hls._cluster.units import format_size
from bapipe_hls._planner.breakdown import PARTS, dsp_shares
from bapipe_hls._planner.design import Design
from bapipe_hls._planner.plan import Plan
from bapipe_hls._planner.simulation import simulate
from bapipe_hls._report import charts, timeline
from bapipe_hls._report.measured import Measured
from bapipe_hls._text import printable, rate
from bapipe_hls._verify.verify import Verification


def _source(name: str) -> str:
    return (resources.files("bapipe_hls.templates") / "report" / name).read_text("utf-8")


def _shown(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["kinds"] = timeline.KINDS
    environment.filters |= {
        "whole": "{:,.0f}".format,
        "duration": timeline.duration,
        "percent": "{:.1%}".format,
        "place": "{:.4f}%".format,
        "rate": rate,
        "size": format_size,
    }
    return environment


def report_page(
    plan: Plan, measured: Measured | None = None, verification: Verification | None = None
) -> str:
    chosen, script = plan._arrangement, _source("hover.js")
    layers = charts.layers(chosen)
    return (
        _environment()
        .get_template("page.html.j2")
        .render(
            version=bapipe_hls.__version__,
            style=Markup(_source("style.css")),
            script=Markup(script),
            script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            model=plan._model._name,
            warnings=plan.warnings,
            plan=chosen,
            result=simulate(plan),
            timeline=timeline.lay_out(chosen.events),
            spending=charts.spending(chosen.events),
            layers=layers,
            slowest=charts.slowest(layers),
            uses=list(map(chosen.uses, range(len(chosen.stages)))),
            contenders=charts.contenders(plan),
            dsp_parts=PARTS,
            dsp_shares=dsp_shares(chosen) if isinstance(chosen, Design) else None,
            measured=measured,
            measured_timeline=measured and timeline.lay_out(measured.events),
            measured_spending=measured and charts.spending(measured.events),
            verification=verification,
        )
    )
