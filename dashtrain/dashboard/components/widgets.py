"""The small components that pages are made of.

A user's text is always passed as a component's child, so the browser never reads it as HTML. The argument
`style` is the name of a class in `assets/style.css`.
"""

from collections.abc import Mapping, Sequence
from json import dumps
from typing import Any, NamedTuple, TypeAlias

from dash import dcc, html

from dashtrain.core.findings import SEVERITIES
from dashtrain.core.names import make_file_stem
from dashtrain.dashboard.figures.base import Figure
from dashtrain.dashboard.figures.time_axis import apply_time_axis
from dashtrain.dashboard.i18n import _
from dashtrain.dashboard.view import View

Element: TypeAlias = dict[str, Any]  # A Dash component as plain data.

CRITICAL_LEVEL = SEVERITIES.index("critical")  # The store gives a severity as its index in `SEVERITIES`.
_GRAPH_CONFIG = {
    "displayModeBar": False,
    "showSendToCloud": False,
    "displaylogo": False,
    "doubleClick": "autosize",
    "showTips": False,
    "showAxisDragHandles": False,
    "responsive": True,
}


def element(tag: str, children: Any, **attributes: Any) -> Element:
    """Return an HTML component as plain data. Use it for long lists, where Dash's classes are too slow."""
    return {"type": tag, "namespace": "dash_html_components", "props": {"children": children, **attributes}}


def query_button(
    label: Any, changes: Mapping[str, str | None], style: str, *, pressed: bool | None = None
) -> html.Button:
    """Return a button that sets parameters in the URL. The value None removes a parameter."""
    attributes: dict[str, Any] = {"data-query": dumps(changes)}
    if pressed is not None:
        attributes["aria-pressed"] = str(pressed).lower()
    return html.Button(label, className=style, **attributes)


class Flip(NamedTuple):
    """Words that a click adds to a list in the URL, or removes if they are already there.

    `assets/address.js` reads these fields by name.
    """

    name: str  # The URL parameter of this name holds the list.
    words: Sequence[str]
    is_inverted: bool = False  # An inverted button is pressed while its words are absent.
    most: int | None = None  # A list of this length takes no more words.
    obsolete: Sequence[str] = ()  # These words no longer mean anything, so a click removes them.


def flip_button(label: Any, change: Flip, style: str, *, pressed: bool) -> Element:
    """Return a button that adds words to a list in the URL, or removes them.

    The browser computes the new list at the click. A list computed here would be out of date after the next
    click, and would undo that click.
    """
    attributes: dict[str, Any] = {"data-flip": dumps(change._asdict()), "aria-pressed": str(pressed).lower()}
    return element("Button", label, className=style, **attributes)


def action_button(label: str, style: str, action: str, **arguments: str | int) -> html.Button:
    """Return a button that runs an action of `assets/address.js`, which works from the URL at the click."""
    attributes: dict[str, Any] = {"data-relative": dumps({"action": action, **arguments})}
    return html.Button(label, className=style, **attributes)


def pager(page: int, page_count: int, parameter: str) -> html.Div | None:
    """Return the buttons that turn the page in the URL's `parameter`, or None if there is only one page."""
    if page_count <= 1:
        return None
    children: list[Any] = [html.Span(_("Page {page} of {pages}").format(page=page, pages=page_count))]
    for label, offset in ((_("Previous"), -1), (_("Next"), 1)):
        button = action_button(label, "switch", "turnPage", by=offset, pages=page_count, parameter=parameter)
        # A button that is really disabled would lose the keyboard's focus.
        setattr(button, "aria-disabled", str(not 1 <= page + offset <= page_count).lower())
        children.append(button)
    return html.Div(children, className="pager")


def icon_button(id: str, label: str, **attributes: Any) -> html.Button:
    """Return a button that shows only the icon for its id. The label is for tooltips and screen readers."""
    hidden_label = html.Span(label, className="unseen")
    return html.Button(hidden_label, id=id, title=label, className="action", **attributes)


def segments(name: str, labels: Mapping[str, str], chosen: str) -> html.Div:
    """Return a button for every value of a URL parameter. The first is the default, which the URL omits."""
    default = next(iter(labels))
    buttons = [
        query_button(label, {name: None if value == default else value}, "segment", pressed=value == chosen)
        for value, label in labels.items()
    ]
    return html.Div(buttons, className="segments", role="group")


def toggle(view: View, name: str, word: str, label: str, *, default: bool = False) -> tuple[bool, Element]:
    """Return whether a switch is on, and its button.

    The URL parameter `name` lists the words of all switches that differ from their default.
    """
    is_on = not default if word in view.words(name) else default
    return is_on, flip_button(label, Flip(name, [word], is_inverted=default), "switch", pressed=is_on)


def text_filter(view: View, name: str, placeholder: str) -> html.Label:
    """Return a search box whose text goes into the URL parameter `name`."""
    box = dcc.Input(
        id={"query": name},
        value=view.text_or_empty(name),
        type="search",
        placeholder=placeholder,
        debounce=0.4,
    )
    return html.Label([html.Span(placeholder, className="unseen"), box], className="filter")


def dropdown_settings() -> dict[str, Any]:
    """Return the keyword arguments that every `dcc.Dropdown` gets."""
    labels = {"search": _("Search"), "clear_search": _("Clear"), "no_options_found": _("Nothing matches.")}
    return {"clearable": False, "maxHeight": 400, "labels": labels}


def graph(key: str, figure: Figure, *, zooms: bool = True, clicks: str = "") -> dcc.Graph:
    """Return the component that draws a figure, on a time axis if the viewer has chosen one.

    `key` must be unique on the page. With `zooms`, dragging on the chart zooms the whole page.
    `clicks` says what a click on the chart selects: "layer", "step", or nothing.
    """
    apply_time_axis(figure)
    return dcc.Graph(
        id={"chart": key, "zooms": zooms, "clicks": clicks},
        figure=figure,
        config=_GRAPH_CONFIG,  # type: ignore[arg-type]
        className="plot",
        responsive=True,
        style={"height": None},
    )


def chart_preloader() -> html.Div:
    """Return a hidden chart for a page's skeleton.

    Dash loads plotly.js only for the first chart. With this one, it does so while the server reads the data.
    """
    return html.Div(dcc.Graph(config=_GRAPH_CONFIG), className="preloader", hidden=True)  # type: ignore[arg-type]


def card(
    title: str,
    body: Any,
    *,
    short_title: str = "",
    hint: str = "",
    value: str = "",
    controls: Sequence[Any] = (),
    footer: Any = None,
    csv: str | None = None,
) -> list[Any]:
    """Return the contents of a slot. For a card with a chart, pass the URL of the chart's values as `csv`.

    A long title wraps. To keep it short, pass its label from `shorten_names` as `short_title`.
    Every card has the same four children, even if some are empty, so that a refresh updates a chart in place.
    """
    if csv:
        controls = [*controls, _download_menu(title, csv)]
    heading = html.H2([html.Span(short_title or title, title=title), html.Span(value, className="value")])
    return [
        html.Header([heading, html.Div(list(controls), className="controls")]),
        html.P(hint, className="hint", title=hint),
        html.Div(body, className="content"),
        html.Footer(footer),
    ]


def _download_menu(title: str, csv_url: str) -> html.Details:
    file_name = make_file_stem(title)
    saves_png: dict[str, Any] = {"data-png": ""}
    items = [
        html.A("CSV", href=csv_url, download=f"{file_name}.csv", className="item"),
        html.Button("PNG", className="item", **saves_png),
    ]
    return menu(_("Download"), items, icon="download")


def download_link(file_name: str, url: str) -> html.A:
    """Return a link that looks like a button, and saves a file under this name."""
    return html.A(file_name, href=url, download=file_name, className="switch saves")


def menu(label: str, items: Sequence[Any], *, icon: str = "", id: str | None = None) -> html.Details:
    """Return a pop-up menu. With an icon, the label is only for tooltips and screen readers."""
    if icon:
        summary = html.Summary(html.Span(label, className="unseen"), title=label, className=f"action {icon}")
    else:
        summary = html.Summary(label, title=label, className="switch")
    attributes: dict[str, Any] = {"id": id} if id else {}
    return html.Details([summary, html.Div(list(items), className="popup")], className="menu", **attributes)


def legend_entry(colour: str, label: str) -> html.Span:
    """Return one entry of a legend."""
    return html.Span([html.Span(className="swatch", style={"background": colour}), label], className="key")


def ramp_legend(style: str, low_label: str, high_label: str) -> html.Span:
    """Return the legend of a colour ramp, with a label at either end."""
    return html.Span([low_label, html.Span(className=f"ramp {style}"), high_label], className="key")


def scrollable(table: html.Table, label: str) -> html.Div:
    """Wrap a wide table so that it scrolls, with the keyboard too."""
    attributes: dict[str, Any] = {"aria-label": label}
    return html.Div(table, className="scrolls", tabIndex=0, role="group", **attributes)


def slot(id: str, style: str = "") -> html.Section:
    """Return an empty card for a page's skeleton. The page's `render` fills it."""
    return html.Section(id=id, className=f"card {style}".strip())


def empty(message: str) -> html.P:
    """Return the body of a card that has no data. The message says why."""
    return html.P(message, className="empty")


def table(rows: Sequence[tuple[str, Any]]) -> html.Table:
    """Return a table of labels and values. An empty value is shown as a dash."""
    lines = [html.Tr([html.Th(label, scope="row"), table_cell(value)]) for label, value in rows]
    return html.Table(html.Tbody(lines), className="facts")


def table_cell(content: Any, **attributes: Any) -> html.Td:
    """Return a cell of a table, which shows a dash if it has no content."""
    return html.Td(content if content else "–", **attributes)


def notice(severity: str, *content: Any) -> html.Div:
    """Return a message with an icon. `severity` is "critical", "warning" or "info"."""
    return html.Div(
        [html.Span(className="icon"), html.P(list(content))], className=f"notice {severity}", role="status"
    )


def connection_snippet(store: str | None = None) -> html.Pre:
    """Return the lines of code that connect a training script to a store."""
    store_argument = "" if store is None else f", store={store!r}"
    comment = _("inside the training loop")
    lines = [
        "import dashtrain",
        "",
        f"session = dashtrain.watch(model, optimizer{store_argument})",
        f"session.log(loss=loss)  # {comment}",
    ]
    return html.Pre(html.Code("\n".join(lines)))
