"""Describes everything on the metrics page but its charts: the legend, the sections and the menus."""

import sys
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from dashtrain.core.loss_names import is_held_out, is_loss, likely_loss
from dashtrain.core.lru_cache import VIEW_IDLE_SECONDS, LruCache
from dashtrain.core.names import natural_key
from dashtrain.dashboard.i18n import _, ngettext
from dashtrain.dashboard.metrics.selection import Selection, Source
from dashtrain.dashboard.metrics.styles import TITLE_CHARACTERS
from dashtrain.dashboard.shell import picks
from dashtrain.dashboard.short_names import shorten_names
from dashtrain.query import configs

MAX_GROUP_KEYS = 200
_MAX_CACHED_NAMES = 1_000_000


class Section(NamedTuple):
    """The metrics whose names share a prefix. The section of the names without a prefix is called ""."""

    prefix: str
    names: list[str]


def sort_into_sections(names: Iterable[str]) -> list[Section]:
    """Sort names into sections by their prefixes.

    The training loss and its section come first, and then the sections of validation and test data.
    """
    names = list(names)
    by_prefix: dict[str, list[str]] = defaultdict(list)
    for name in names:
        by_prefix[_find_prefix(name)].append(name)
    for prefix, members in list(by_prefix.items()):
        if prefix and len(members) == 1 and "/" not in members[0].lstrip("/"):
            by_prefix[""] += by_prefix.pop(prefix)  # Only a slash makes a section for a single name.

    loss = likely_loss(filter(is_loss, names))

    def rank(section: Section) -> tuple[object, ...]:
        is_validation = is_held_out(section.prefix)
        return section.names[0] != loss, not is_validation, natural_key(section.prefix.casefold())

    sections = [
        Section(prefix, sorted(members, key=lambda name: (name != loss, natural_key(name.casefold()))))
        for prefix, members in by_prefix.items()
    ]
    return sorted(sections, key=rank)


def _find_prefix(name: str) -> str:
    """Return what comes before the first slash, or else the first dot, or else a start such as `val_`."""
    name = name.lstrip("/")
    prefix, separator, _rest = name.partition("/" if "/" in name else ".")
    if separator:
        return prefix
    word, separator, _rest = name.partition("_")
    return word if separator and (word in ("train", "training") or is_held_out(word)) else ""


class Outliner:
    """Describes selections, and remembers the names of each worker until it logs again."""

    def __init__(self) -> None:
        self._names = LruCache[tuple[Hashable, list[str]]](_MAX_CACHED_NAMES, VIEW_IDLE_SECONDS)

    def describe(self, selection: Selection, known_names: str | None) -> dict[str, Any]:
        """Return the outline. It lacks the sections if `known_names` shows that the browser has them."""
        names = sorted(set().union(*map(self._list_names, selection.sources)))
        names_version = checksum(names)
        outline: dict[str, Any] = {
            "namesVersion": names_version,
            "dataVersion": checksum([(source.version, source.label) for source in selection.sources]),
            "sessions": [picks.key_of(source.session.row.id) for source in selection.sources],
            "members": _describe_members(selection),
            "group": selection.grouping.choice,
            "groupKeys": configs.list_differing_keys(selection.grouping.configs)[:MAX_GROUP_KEYS],
            "notices": _list_notices(selection),
        }
        if names_version != known_names:
            titles = shorten_names(names, TITLE_CHARACTERS)
            outline["sections"] = [section._asdict() for section in sort_into_sections(names)]
            outline["titles"] = [(name, title) for name, title in titles.items() if title != name]
        return outline

    def _list_names(self, source: Source) -> list[str]:
        key = source.session.identity, source.data.worker.key
        cached = self._names.get(key)
        if cached and cached[0] == source.version:
            return cached[1]
        names = list(map(sys.intern, source.data.list_series("scalar")))  # Most sessions have the same names.
        self._names.put(key, (source.version, names), len(names) + 1)
        return names


def checksum(value: object) -> str:
    """Return a short text that changes with the value."""
    return f"{zlib.crc32(ascii(value).encode()):x}"


def _describe_members(selection: Selection) -> list[dict[str, Any]]:
    labels = shorten_names([member.label for member in selection.members], TITLE_CHARACTERS)
    described = []
    for member in selection.members:
        count = len(member.sources)
        label = labels[member.label]
        described.append(
            {
                "key": member.key,
                "label": label if count == 1 else f"{label} (n = {count})",
                "sessions": [source.label for source in member.sources],
                "isRunning": any(source.session.row.status == "running" for source in member.sources),
                **member.style._asdict(),
            }
        )
    return described


def _list_notices(selection: Selection) -> list[str]:
    notices = []
    if selection.gone:
        message = ngettext(
            "{count} session of this link is gone.", "{count} sessions of this link are gone.", selection.gone
        )
        notices.append(message.format(count=selection.gone))
    if len(set(selection.view.words("pick"))) > picks.MAX_PICKED:
        notices.append(_("This page shows the first {count} sessions.").format(count=picks.MAX_PICKED))
    return notices
