"""Parses and checks the `rules` option, which mutes a rule or changes its threshold."""

import difflib
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, TypeAlias

from dashtrain.core.findings import RULE_NAME_PATTERN
from dashtrain.diagnosis.custom.checks import check_custom_rules
from dashtrain.diagnosis.registry import built_in_rules
from dashtrain.diagnosis.rule import Rule
from dashtrain.errors import ArgumentError

# The threshold for each rule that is named, or None to mute the rule. Jobs store this as JSON.
Choices: TypeAlias = dict[str, float | None]

_TYPO_SIMILARITY = 0.85


def parse_choices(option: Any) -> Choices:
    """Parse the `rules` of a reader or a dashboard: a mapping, or text like `dead_units=off,saturation=0.9`.

    A reader does not have the code of users' rules. So it can mute one by its name, but it cannot change
    the threshold. A wrong value raises `ArgumentError`.
    """
    rules = built_in_rules()
    choices: Choices = {}
    for name, value in _as_mapping(option).items():
        if name in rules:
            choices[name] = _parse_choice(rules[name], value)
        elif not _may_be_custom_rule(name):
            raise unknown_rule_error(name, list(rules))
        elif _means_off(value):
            choices[name] = None
        else:
            raise ArgumentError(
                f"{name!r} is not a built-in rule, so here it can only be 'off', not {value!r}. A rule of "
                "your own runs in the job. Set its threshold there, with StatsConfig(rules=...)."
            )
    return choices


def parse_job_choices(option: Any, custom_rules: Sequence[type[Rule]]) -> Choices:
    """Parse the `rules` of a job, which has all its rules at hand. A wrong value raises `ArgumentError`."""
    rules = {**built_in_rules(), **{rule.name: rule for rule in custom_rules}}
    choices: Choices = {}
    for name, value in _as_mapping(option).items():
        if name not in rules:
            raise unknown_rule_error(name, list(rules))
        choices[name] = _parse_choice(rules[name], value)
    return choices


def check_job_rules(choices: Any, custom_rules: Any) -> None:
    """Raise `ArgumentError` unless these are valid values of `StatsConfig.rules` and `custom_rules`."""
    check_custom_rules(custom_rules)
    parse_job_choices(choices, custom_rules)


def changed_thresholds(choices: Choices) -> dict[str, float]:
    """Return the thresholds of built-in rules that differ from their defaults, sorted by name."""
    rules = built_in_rules()
    return {
        name: threshold
        for name, threshold in sorted(choices.items())
        if name in rules and threshold is not None and threshold != rules[name].threshold
    }


def cache_key(choices: Choices) -> str:
    """Return a text that changes when a rule is added, gets a new version, or gets another threshold."""
    specs = [
        (name, rule.version, rule.threshold, sorted(rule.may_cause))
        for name, rule in built_in_rules().items()
    ]
    digest = hashlib.sha256(repr(specs).encode()).hexdigest()[:16]
    return f"{digest} {changed_thresholds(choices)}"


def muted_rules(choices: Choices) -> set[str]:
    return {name for name, threshold in choices.items() if threshold is None}


def unknown_rule_error(name: Any, known_names: Sequence[str]) -> ArgumentError:
    return ArgumentError(
        f"rules must be among {', '.join(sorted(known_names))}; not {name!r}. "
        "A rule of your own must be in the job's StatsConfig(custom_rules=...)."
    )


def _as_mapping(option: Any) -> Mapping[Any, Any]:
    if not option:
        return {}
    if isinstance(option, Mapping):
        return option
    if not isinstance(option, str):
        raise ArgumentError(
            f"rules must be a mapping, such as {{'dead_units': 'off'}}, not {option!r}. "
            "Rule classes belong in custom_rules."
        )
    entries = [entry.partition("=") for entry in option.split(",") if entry.strip()]
    return {name.strip(): value for name, _equals, value in entries}


def _may_be_custom_rule(name: Any) -> bool:
    """Return whether this is a valid name that does not look like a misspelt built-in rule."""
    if not isinstance(name, str) or not re.match(RULE_NAME_PATTERN, name):
        return False
    built_in_names = list(built_in_rules())
    is_shortened = any(built_in_name.startswith(name) for built_in_name in built_in_names)
    return not is_shortened and not difflib.get_close_matches(name, built_in_names, cutoff=_TYPO_SIMILARITY)


def _means_off(value: Any) -> bool:
    return value is None or value is False or (isinstance(value, str) and value.strip().lower() == "off")


def _parse_choice(rule: type[Rule], value: Any) -> float | None:
    if _means_off(value):
        return None
    if rule.threshold is None:
        raise ArgumentError(f"The rule {rule.name} has no threshold, so it can only be 'off', not {value!r}.")
    with suppress(ValueError):
        if isinstance(value, Real | str) and value is not True and 0 < float(value) < math.inf:
            return float(value)
    raise ArgumentError(
        f"The rule {rule.name} takes 'off' or a threshold above 0, such as {rule.threshold:g}; not {value!r}."
    )
