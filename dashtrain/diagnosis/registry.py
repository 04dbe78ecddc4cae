"""Collects the built-in rules from the modules in `diagnosis/rules/`."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from dashtrain.core.findings import Finding
from dashtrain.diagnosis import rules
from dashtrain.diagnosis.built_in import BuiltInRule
from dashtrain.diagnosis.failures import RuleFailed
from dashtrain.startup.collector import loading_modules


@cache
@loading_modules()
def built_in_rules() -> Mapping[str, type[BuiltInRule]]:
    """Return every built-in rule by its name, ordered by file and then by position in the file."""
    rule_by_name: dict[str, type[BuiltInRule]] = {}
    for module_info in pkgutil.iter_modules(rules.__path__, prefix=f"{rules.__name__}."):
        module = importlib.import_module(module_info.name)
        for member in vars(module).values():
            is_defined_here = isinstance(member, type) and member.__module__ == module.__name__
            if not is_defined_here or not issubclass(member, BuiltInRule) or "name" not in vars(member):
                continue
            if member.name in rule_by_name:
                raise ValueError(f"Two built-in rules have the name {member.name!r}. Rename one of them.")
            rule_by_name[member.name] = member
    return rule_by_name


def find_rule(finding: Finding) -> type[BuiltInRule] | None:
    """Return the rule that made a finding, or None for a user's rule or a rule of a newer version."""
    if finding.is_custom:
        return None
    if finding.rule == RuleFailed.name:
        return RuleFailed
    return built_in_rules().get(finding.rule)
