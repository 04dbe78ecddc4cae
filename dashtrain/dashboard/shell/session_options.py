"""The sessions that the header's dropdown offers."""

import time
from datetime import datetime, tzinfo
from typing import Any, NamedTuple, TypeAlias

from dashtrain.core.lru_cache import LruCache
from dashtrain.dashboard.components import findings, tables, widgets
from dashtrain.dashboard.context import Context
from dashtrain.dashboard.i18n import _, time_zone
from dashtrain.dashboard.shell.polling import viewer_key
from dashtrain.query.sweeps.table import SessionTable
from dashtrain.store.catalog import Survey
from dashtrain.store.diagnoses import Headline
from dashtrain.store.sessions.read import SessionRow

Option: TypeAlias = dict[str, Any]

MAX_OPTIONS = 500
# With this many running jobs, the list may change between any two polls. It is then made less often.
CROWD_JOBS = 50
CROWDED_PERIOD_SECONDS = 5.0
_MAX_KEPT_LISTS = 8


class OptionList(NamedTuple):
    """The options, with the state of the stores and the monotonic time at which they were made."""

    options: list[Option]
    survey: Survey
    made_at: float


class OptionLists:
    """Keeps the options for each sort of viewer. The list changes far less often than a session's status."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lists = LruCache[OptionList](_MAX_KEPT_LISTS)

    def read(self, survey: Survey) -> OptionList:
        """Return the options for this survey. On a crowded server, they may be those of an earlier one."""
        kept = self._lists.get(viewer_key())
        if kept:
            is_recent = time.monotonic() - kept.made_at < CROWDED_PERIOD_SECONDS
            if kept.survey == survey or (is_recent and survey.live_attempts >= CROWD_JOBS):
                return kept
        made = OptionList(list_newest(self._context), survey, time.monotonic())
        self._lists.put(viewer_key(), made)
        return made


def list_newest(context: Context) -> list[Option]:
    """Return an option for each of the newest sessions. A last line says where the others are."""
    index = context.catalog.read_index_of_newest(MAX_OPTIONS + 1)
    newest = index.everything[:MAX_OPTIONS]
    headlines = SessionTable(index, findings.list_muted_rules(context)).read_headlines(newest)
    zone = time_zone()
    options = [
        _make_option(row, headline, zone)
        for row, headline in zip(index.read_rows(newest), headlines, strict=True)
    ]
    if len(index.ids) > MAX_OPTIONS:
        options.append(
            {"label": _("Older sessions are on the Sessions page."), "value": "", "disabled": True}
        )
    return options


def include(options: list[Option], shown: SessionRow | None) -> list[Option]:
    """Add the session in view if it is too old to be offered, because a dropdown shows only its options."""
    if shown is None or any(option["value"] == shown.id for option in options):
        return options
    return [_make_option(shown, None, time_zone()), *options]


def _make_option(row: SessionRow, headline: Headline | None, zone: tzinfo) -> Option:
    pieces = [f"{row.project} / {row.name}" if row.project else row.name]
    if headline:
        symbol = "✕" if headline.severity_level == widgets.CRITICAL_LEVEL else "△"
        pieces.append(f"{symbol} {findings.headline_title(headline)}")
    pieces.append(f"{datetime.fromtimestamp(row.started, zone):%m-%d %H:%M}")
    if row.status != "finished":
        pieces.append(tables.status_label(row.status))
    label = " · ".join(pieces)
    return {"label": label, "value": row.id, "search": f"{label} {row.id}"}
