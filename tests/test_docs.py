import re
import sqlite3
from contextlib import closing
from dataclasses import fields

import pytest

import dashtrain
from dashtrain.cli import main
from tests.helpers import ROOT

REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")


def public(owner):
    return [name for name in vars(owner) if not name.startswith("_")]


def test_the_reference_lists_every_public_name():
    names = [
        *dashtrain.__all__,
        *public(dashtrain.Reader),
        *(f"Session.{each}" for each in public(dashtrain.Session)),
    ]
    for options in (dashtrain.StatsConfig, dashtrain.TensorConfig, dashtrain.Settings):
        names += [field.name for field in fields(options)]
    names += [f"dashtrain {command}" for command in main.list_commands(None)]
    assert [name for name in names if not re.search(rf"`{name}\b", REFERENCE)] == []


def test_the_reference_lists_every_route(store):
    rules = [
        re.sub(r"path:|any\(.*\):", "", rule.rule)
        for rule in dashtrain.create_app(store).server.url_map.iter_rules()
    ]
    routes = [rule for rule in rules if rule.startswith("/train/")]
    assert len(routes) > 20
    assert [route for route in routes if f"`{route}`" not in REFERENCE] == []


def test_the_reference_has_the_columns_of_every_view(store):
    dashtrain.init().finish()
    with closing(sqlite3.connect(store)) as database:
        views = database.execute("SELECT name FROM sqlite_master WHERE type = 'view'").fetchall()
        assert views
        for (view,) in views:
            columns = ", ".join(each[0] for each in database.execute(f"SELECT * FROM {view}").description)
            assert f"| `{view}` | `{columns}` |" in REFERENCE


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
