"""Checks on a rule's fields, so that a bad setting fails when it is made and not mid-run."""

import math
from numbers import Integral, Real


def require_count(rule: object, field: str, least: int) -> None:
    """Raise unless the field is an integer of at least `least`."""
    value = getattr(rule, field)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(_error_message(rule, field, f"an integer of at least {least}"))


def require_number(
    rule: object, field: str, low: float = -math.inf, high: float = math.inf
) -> None:
    """Raise unless the field is a finite number from `low` to `high`."""
    value = getattr(rule, field)
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not low <= value <= high:
        bounds = f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}"
        raise ValueError(
            _error_message(rule, field, "a finite number" + bounds * (low > -math.inf))
        )


def require_choice(rule: object, field: str, choices: tuple[str, ...]) -> None:
    """Raise unless the field is one of `choices`."""
    if getattr(rule, field) not in choices:
        raise ValueError(_error_message(rule, field, " or ".join(map(repr, choices))))


def require_text(rule: object, field: str) -> None:
    """Raise unless the field is a string that is not empty."""
    value = getattr(rule, field)
    if not isinstance(value, str) or not value:
        raise ValueError(_error_message(rule, field, "a string that is not empty"))


def _error_message(rule: object, field: str, expected: str) -> str:
    return f"{type(rule).__name__}'s {field} must be {expected}, not {getattr(rule, field)!r}."
