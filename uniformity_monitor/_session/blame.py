"""Decide whether a setup error is a mistake in the user's arguments, and so may be raised."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from uniformity_monitor._core.errors import NeedsTraceError, SetupError
from uniformity_monitor._embed.plan import Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._locate.layers import is_tower_word, named_layer
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._sets.eval_set import EvalSet
from uniformity_monitor._settings import DEFAULT_SAMPLES, Settings
from uniformity_monitor._torch import roles
from uniformity_monitor._torch.containers import leaves

_Form = tuple[int, ...] | int
"""The shape of one sample, or only the number of axes for tokens, whose length varies."""


def is_users_mistake(
    error: SetupError, plan: Plan, runner: Runner, first: EvalSet | None, trace: Trace | None
) -> bool:
    """Return whether an argument is shown to be wrong. `trace` is the traced step, if any."""
    settings = plan.settings
    if not isinstance(error, NeedsTraceError):
        return _is_about_a_given_argument(error, settings)
    # No route was found. That is the monitor's failure, unless an argument is shown to be wrong.
    modules = runner.modules
    named = {name: path for name, path in settings.layers.items() if path}
    if settings.forward or any(is_tower_word(path, modules) for path in named.values()):
        return True
    chooses_inputs = settings.held_out is not None or settings.views is not None
    if trace is None:
        # A frozen model will have no step to trace, and an error interrupts no training.
        is_frozen = not any(each.requires_grad for each in runner.model.parameters())
        return is_frozen and (bool(named) or chooses_inputs)
    paths = [named_layer(name, path, modules).path for name, path in named.items()]
    if not all(any(roles.is_within(call.path, path) for call in trace.calls) for path in paths):
        return True
    return chooses_inputs and _is_unlike_training(plan, runner, first, trace)


def _is_about_a_given_argument(error: SetupError, settings: Settings) -> bool:
    given = {
        "layers": any(settings.layers.values()),
        "pool": any(settings.pool.values()),
        "held_out": settings.held_out is not None,
        "views": settings.views is not None,
        "forward": settings.forward is not None,
        "max_samples": settings.max_samples > DEFAULT_SAMPLES,
    }
    return not error.about or any(given[name] for name in error.about)


def _is_unlike_training(plan: Plan, runner: Runner, first: EvalSet | None, trace: Trace) -> bool:
    """Return whether no held-out input is shaped like any input of the training step."""
    held_out: Any = plan.sample.views if plan.sample else None
    if held_out is None and first:
        with suppress(Exception), runner.isolated():
            held_out = first.first_raw_batch(runner.limit.rows)
    given = [value for call in trace.calls if call.parent is None for value in call.inputs.values()]
    trained = _forms((value.shape, value.dtype) for value in given) | _forms_in(trace.batch)
    return bool(trained) and trained.isdisjoint(_forms_in(held_out))


def _forms_in(data: Any) -> set[_Form]:
    return _forms((tuple(each.shape), each.dtype) for each in leaves(data) if not each.is_nested)


def _forms(tensors: Iterable[tuple[tuple[int, ...], torch.dtype | None]]) -> set[_Form]:
    return {
        shape[1:] if dtype.is_floating_point else len(shape)
        for shape, dtype in tensors
        if dtype is not None and len(shape) > 1
    }
