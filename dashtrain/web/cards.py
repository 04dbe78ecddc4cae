"""Cards that several pages use."""

import zlib
from collections.abc import Callable
from typing import Any

from dashtrain.diagnosis.wording import titles
from dashtrain.store.curves import Curve
from dashtrain.web import formats, widgets
from dashtrain.web.context import Subject
from dashtrain.web.figures.base import Figure, StepAxis
from dashtrain.web.figures.curves import has_outliers, scalar_figure
from dashtrain.web.guides import Guide
from dashtrain.web.i18n import _

_MOST_MARKS = 12


def step_axis(subject: Subject) -> StepAxis:
    worker = subject.data.worker
    last_step = worker.last_step
    if last_step and worker.status == "running":  # Up to 3% ahead, so that not every step moves every chart.
        last_step |= (1 << max(last_step.bit_length() - 6, 0)) - 1
    # One that holds from the first step has no moment to mark, and NaN has marks of its own.
    causes = [each for each in subject.findings if each.step and not each.cause and each.rule != "non_finite"]
    return StepAxis(
        f"{subject.session.row.id} {worker.name}",
        last_step,
        subject.view.zoom,
        subject.data.list_restarts(),
        [(each.step, each.severity, titles(_)[each.rule]) for each in causes[:_MOST_MARKS]],
    )


def key_for(name: str) -> str:
    """Stands for a user's name in an id or an address."""
    return f"s{zlib.crc32(name.encode()):x}"


def chart_card(
    subject: Subject,
    key: str,
    guide: Guide,
    draw: Callable[[bool], Figure],
    *,
    log: bool,
    clicks: str = "",
    footer: Any = None,
) -> list[Any]:
    """`draw` is told whether the axis is logarithmic; `log` is the default."""
    is_log, switch = widgets.toggle(subject.view, "log", key, _("log"), default=log)
    body = widgets.graph(key, draw(is_log), clicks=clicks)
    return widgets.card(guide.title, body, hint=guide.good, controls=[switch], footer=footer)


def empty_card(guide: Guide, why: str) -> list[Any]:
    return widgets.card(guide.title, widgets.empty(why), hint=guide.good)


def scalar_card(
    subject: Subject, axis: StepAxis, key: str, guide: Guide, curve: Curve, *, from_zero: bool = False
) -> list[Any]:
    log, log_switch = widgets.toggle(subject.view, "log", key, _("log"))
    clip, clip_switch = widgets.toggle(subject.view, "unclipped", key, _("clip outliers"), default=True)
    figure = scalar_figure(guide.title, curve, axis, log=log, clip=clip, from_zero=from_zero)
    return widgets.card(
        guide.title,
        widgets.graph(key, figure),
        hint=guide.good,
        value=formats.number(curve.values[-1]),
        controls=[clip_switch, log_switch] if not log and has_outliers(curve) else [log_switch],
    )
