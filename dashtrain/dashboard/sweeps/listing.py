"""Draws one page of the table of sessions."""

import math
from collections.abc import Sequence
from typing import Any

from dash import dcc, html

from dashtrain.core.loss_names import training_loss
from dashtrain.core.records import Labels
from dashtrain.dashboard import formats
from dashtrain.dashboard.components import findings, tables, widgets
from dashtrain.dashboard.components.widgets import Element, element
from dashtrain.dashboard.editing.form import edit_button
from dashtrain.dashboard.figures.line_styles import choose_line_style
from dashtrain.dashboard.i18n import _
from dashtrain.dashboard.shell import picks
from dashtrain.dashboard.short_names import shorten_names
from dashtrain.dashboard.sweeps.controls import sweep_button, term_button
from dashtrain.dashboard.sweeps.selection import Selection, column_label, column_name, statistic_label
from dashtrain.query import configs
from dashtrain.query.sweeps import columns
from dashtrain.query.sweeps.columns import CONFIG, Column
from dashtrain.query.sweeps.table import CRITICAL, UNJUDGED
from dashtrain.query.sweeps.terms import quote
from dashtrain.store.sessions.read import SessionRow

PAGE_ROWS = 25
_MAX_HEADING_CHARACTERS = 28
_MAX_VALUE_CHARACTERS = 28
_MAX_EXACT_CHARACTERS = 8  # A config's number that is no longer than this is shown as it was written.
_OTHER_EXTREME = {columns.LOWEST: columns.HIGHEST, columns.HIGHEST: columns.LOWEST}


class Listing:
    """The rows in view, and the buttons that tick them and turn the pages."""

    def __init__(self, selection: Selection, picked: Sequence[SessionRow]) -> None:
        self._selection = selection
        self._table = selection.table
        self._view = selection.view
        self._picked_colours = {row.id: choose_line_style(place).colour for place, row in enumerate(picked)}
        existing_keys = {picks.key_of(row.id) for row in picked}
        self._obsolete_keys = [key for key in self._view.words("pick") if key not in existing_keys]

        self._page_count = max(math.ceil(len(selection.matches) / PAGE_ROWS), 1)
        self._page = min(self._view.integer("page") or 1, self._page_count)
        start = (self._page - 1) * PAGE_ROWS
        self._positions = selection.ordered[start : start + PAGE_ROWS]
        self._rows = selection.index.read_rows(self._positions)
        self._labels = self._table.read_labels(self._positions)
        self._configs = self._table.read_configs(self._positions)

    def render(self) -> list[Any]:
        """Return the contents of the table's card."""
        if not self._rows:
            return [widgets.empty(_("No session matches the filter."))]
        shown = self._list_columns()
        names = shorten_names([column_name(column) for column in shown], _MAX_HEADING_CHARACTERS)
        headings = [self._render_heading(column, names[column_name(column)]) for column in shown]
        tick_all = self._render_tick(_("Tick all on this page"), [row.id for row in self._rows])
        edit_heading = html.Th(html.Span(_("Edit"), className="unseen"), scope="col")
        head = element("Thead", element("Tr", [element("Td", tick_all), *headings, edit_heading]))

        lines: list[Any] = []
        cells_by_row = zip(*map(self._render_cells, shown), strict=True)
        for row, labels, cells in zip(self._rows, self._labels, cells_by_row, strict=True):
            tick = self._render_tick(_("Tick {name}").format(name=row.name), [row.id])
            edit = edit_button(self._selection.context, row, labels)
            lines.append(element("Tr", [_cell(tick), *cells, element("Td", edit)]))
        table = element("Table", [head, element("Tbody", lines)], className="listing")
        return [element("Div", table, className="scrolls"), html.Footer(self._render_footer())]

    def _list_columns(self) -> list[Column]:
        selection = self._selection
        has_project = selection.sort_column == columns.PROJECT or any(row.project for row in self._rows)
        return [
            columns.NAME,
            *([columns.PROJECT] if has_project else []),
            columns.STATUS,
            columns.FINDING,
            *selection.columns,
            columns.STEP,
            columns.STARTED,
        ]

    def _render_footer(self) -> list[Any]:
        selection = self._selection
        parts: list[Any] = []
        if selection.sort_column.is_metric:
            values = self._table.read_values(selection.sort_column, selection.matches)
            if count := int(values.is_diverged.sum()):
                label = _("Diverged, and sorted after the others: {count}").format(count=formats.count(count))
                term = f"{quote(selection.sort_column.id)}=diverged"
                parts.append(term_button(label, "diverged-count", term))
        if self._page_count == 1:
            return parts
        keys = [picks.key_of(id) for id in selection.index.ids[selection.ordered[: picks.MAX_PICKED]]]
        label = _("Tick all {count}") if len(keys) == len(selection.matches) else _("Tick the first {count}")
        parts.append(widgets.query_button(label.format(count=len(keys)), {"pick": "-".join(keys)}, "switch"))
        return [*parts, widgets.pager(self._page, self._page_count, "page")]

    def _render_heading(self, column: Column, name: str) -> Element:
        selection = self._selection
        direction = "descending" if selection.is_descending else "ascending"
        attributes: dict[str, Any] = {"aria-sort": direction if column == selection.sort_column else "none"}
        # The first click puts the best values, or the worst findings, at the top.
        first = f"-{column.id}" if column.prefers_high or column == columns.FINDING else column.id
        parts: list[Any] = [
            sweep_button(name, "sort", "sortBy", {"first": first}, title=column_label(column))
        ]
        if column.kind in _OTHER_EXTREME:
            other = column._replace(kind=_OTHER_EXTREME[column.kind])
            arguments = {"column": column.id, "other": other.id}
            title = _("Show {column} instead").format(column=column_label(other))
            parts.append(
                sweep_button(statistic_label(column.kind), "statistic", "swap", arguments, title=title)
            )
        elif column.kind == columns.LAST:
            parts.append(html.Span(statistic_label(column.kind), className="statistic"))
        return element("Th", parts, scope="col", className=_style_of(column), **attributes)

    def _render_tick(self, label: str, session_ids: list[str]) -> Element:
        is_ticked = all(session_id in self._picked_colours for session_id in session_ids)
        keys = [picks.key_of(session_id) for session_id in session_ids]
        change = widgets.Flip("pick", keys, most=picks.MAX_PICKED, obsolete=self._obsolete_keys)
        button = widgets.flip_button(
            element("Span", label, className="unseen"), change, "tick", pressed=is_ticked
        )
        if is_ticked and len(session_ids) == 1:
            button["props"]["style"] = {"--accent": self._picked_colours[session_ids[0]]}
        return button

    def _render_cells(self, column: Column) -> list[Element]:
        if column.is_metric:
            return self._render_metric(column)
        if column.kind == CONFIG:
            return self._render_config(column.name)
        contents: list[Any]
        if column == columns.NAME:
            contents = list(map(self._render_name, self._rows, self._labels))
        elif column == columns.PROJECT:
            buttons = {
                project: term_button(project, "", f"project={quote(project)}", title=project)
                for project in {row.project for row in self._rows}
                if project
            }
            contents = [buttons.get(row.project or "") for row in self._rows]
        elif column == columns.STATUS:
            statuses = [row.status for row in self._rows]
            badges = {status: tables.status_badge(status).to_plotly_json() for status in set(statuses)}
            contents = [badges[status] for status in statuses]
        elif column == columns.FINDING:
            contents = self._render_verdicts()
        elif column == columns.STEP:
            contents = [formats.count(row.last_step) for row in self._rows]
        else:
            contents = [formats.short_timestamp(row.started) for row in self._rows]
        return [_cell(content, className=_style_of(column)) for content in contents]

    def _render_name(self, row: SessionRow, labels: Labels) -> list[Any]:
        url = self._selection.context.path("/train/overview") + self._view.link_query(
            session=row.id, worker=""
        )
        parts: list[Any] = [dcc.Link(row.name, url, title=row.id, className="name")]
        parts += [term_button(tag, "tag", f"tag={quote(tag)}") for tag in labels.tags]
        if labels.note:
            parts.append(html.P(labels.note, className="hint", title=labels.note))
        return parts

    def _render_verdicts(self) -> list[html.Span | None]:
        """An empty cell looks like a clean verdict, so a cell also says if nothing could be judged."""
        badges: list[html.Span | None] = []
        verdicts = self._table.read_verdicts(self._positions)
        for verdict, headline in zip(verdicts, self._table.read_headlines(self._positions), strict=True):
            if headline:
                style = "failed" if verdict == CRITICAL else "lost"
                badges.append(html.Span(findings.headline_title(headline), className=f"badge {style}"))
            elif verdict == UNJUDGED:
                badges.append(html.Span(_("Not judged"), className="hint", title=_("Its overview says why.")))
            else:
                badges.append(None)
        return badges

    def _render_metric(self, column: Column) -> list[Element]:
        values = self._table.read_values(column, self._positions)
        texts = formats.numbers(values.numbers.tolist())
        loss_names = self._table.read_loss_names(self._positions)
        has_metric = self._table.has_metric(column.name, self._positions)
        cells = []
        for row, text in enumerate(texts):
            if values.is_missing[row]:
                cells.append(_cell(None, className="number"))
                continue
            if column.kind and not has_metric[row]:
                text = _("diverged")  # It has diverged before it logged this metric.
            parts: list[Any] = [text]
            if column == columns.LOSS and not training_loss([loss_names[row]]):
                # This scalar was guessed from its name, so the cell says which one it is.
                parts.append(html.P(loss_names[row], className="hint", title=loss_names[row]))
            if values.is_diverged[row]:
                title = _("The session has diverged, or this metric has ended as NaN or infinite.")
                if math.isfinite(values.numbers[row]):
                    parts.insert(1, html.Span(_("diverged"), className="remark"))
                cells.append(_cell(parts, className="number diverged", title=title))
            else:
                cells.append(_cell(parts, className="number"))
        return cells

    def _render_config(self, key: str) -> list[Element]:
        whole_texts = [configs.format_value(config, key) for config in self._configs]
        floats = [config[key] if isinstance(config.get(key), float) else None for config in self._configs]
        short_texts = shorten_names(whole_texts, _MAX_VALUE_CHARACTERS)
        cells = []
        for whole, rounded in zip(whole_texts, formats.numbers(floats), strict=True):
            text = rounded if rounded and len(whole) > _MAX_EXACT_CHARACTERS else short_texts[whole]
            attributes = {} if text == whole else {"title": whole}
            cells.append(_cell(text, className="config", **attributes))
        return cells


def _style_of(column: Column) -> str:
    return "number" if column.is_metric or column == columns.STEP else column.kind or column.name


def _cell(content: Any, **attributes: str) -> Element:
    """Return a cell, which shows a dash if it has no content."""
    return element("Td", content if content else "–", **attributes)
