"""Rules read one layer's history of reports and say whether it has collapsed."""

from uniformity_monitor.rules.engine import Finding, Rule

__all__ = ["Finding", "Rule", "default_rules"]


def default_rules() -> list[Rule]:
    """The rules that a monitor uses unless it is given others."""
    return []
