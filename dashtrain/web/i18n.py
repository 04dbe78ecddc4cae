"""Every label goes through `_`, which speaks the language of the request being answered."""

import gettext
from functools import cache
from pathlib import Path

import flask

DOMAIN = "dashtrain"
LOCALES = Path(__file__).parent / "locales"


@cache
def _catalogues() -> dict[str, gettext.NullTranslations]:
    found = sorted(path.parts[-3] for path in LOCALES.glob(f"*/LC_MESSAGES/{DOMAIN}.mo"))
    return {"en": gettext.NullTranslations()} | {
        code: gettext.translation(DOMAIN, LOCALES, [code]) for code in found
    }


def language() -> str:
    if not flask.has_request_context():
        return "en"
    environ = flask.request.environ
    if "dashtrain.language" not in environ:
        environ["dashtrain.language"] = flask.request.accept_languages.best_match(list(_catalogues())) or "en"
    return str(environ["dashtrain.language"])


def _(message: str) -> str:
    return _catalogues()[language()].gettext(message)


def ngettext(singular: str, plural: str, count: int) -> str:
    return _catalogues()[language()].ngettext(singular, plural, count)
