"""Resolve the user's `layers=`, `pair=` and `pool=` to tensors of a traced step."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from uniformity_monitor._core.errors import NeedsTraceError
from uniformity_monitor._core.metric_table import BACKBONE
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._locate import layers as named
from uniformity_monitor._locate.choice import Choice, Reason, choices_in, is_an_embedding, target_of
from uniformity_monitor._locate.features import feature_path
from uniformity_monitor._locate.further import backbone_of, further_targets, source_of
from uniformity_monitor._locate.targets import Target, named_target, target_at, whole_output
from uniformity_monitor._locate.towers import (
    find_towers,
    order_towers,
    suggested_names,
)
from uniformity_monitor._locate.trace import Trace, Value
from uniformity_monitor._settings import Settings
from uniformity_monitor._torch import roles

_TOWER = "which the loss compares with the other tower"
_BY_NAME = "a guess from names, as the loss shows nothing better"


@dataclass(frozen=True)
class LayerTargets:
    targets: dict[str, list[Target]]
    """For each layer that the step ran, its best target and then the alternatives."""
    towers: tuple[str, str] | None
    """Suggested names for two towers, if the loss compares two towers."""
    further: list[Target]
    """The targets to watch beside a layer that the user has not named."""
    choices: list[Choice]


def resolve_layers(
    trace: Trace, layers: Mapping[str, str | None], settings: Settings, source: str | None = None
) -> LayerTargets:
    """Of equally likely embeddings, the one that is watched now is preferred, by its `source`."""
    pair, pools, choices = settings.pair, settings.pool, choices_in(trace)
    peers = [each for each in choices if each.reason is choices[0].reason and is_an_embedding(each)]
    if watched := next((each for each in peers if source_of(each.value) == source), None):
        choices = [watched, *(each for each in choices if each is not watched)]
    towers = find_towers(choices, trace)
    by_name: dict[str, Value] = {}
    if pair and towers:
        by_name = dict(zip(pair, order_towers(pair, towers.embeddings), strict=True))
    targets = {}
    for name, path in layers.items():
        if path is None:
            found = _default_targets(name, choices, trace, is_pooled=pools.get(name) is not None)
        elif name in by_name and _means_the_tower(name, path, by_name[name], trace):
            found = [target_at(by_name[name], name, _TOWER, trace), *_by_path(name, path, trace)]
        else:
            found = _traced_targets([named.named_layer(name, path, trace.modules)], trace)
        if found:
            targets[name] = list(map(whole_output, found)) if pools.get(name) else found
    further = []
    found = [targets[name][0] for name, path in layers.items() if path is None and name in targets]
    if found and choices:
        further = further_targets(choices, towers, settings.further_names, trace)
    elif found and BACKBONE in settings.further_names:
        further = list(filter(None, [backbone_of(found[0].value, Reason.GUESS, trace)]))
    names = suggested_names(towers.embeddings) if towers and towers.are_peers else None
    return LayerTargets(targets, names, further, choices)


def is_conclusive(trace: Trace | None, layers: Mapping[str, str | None]) -> bool:
    """Return whether a later backward pass of the same step is unlikely to give a better target."""
    if trace is None:
        return False
    paths = {roles.unwrapped_path(path.partition("[")[0]) for path in layers.values() if path}
    have_run = all(trace.calls_of(path) for path in paths if path in trace.modules)
    needs_a_choice = None in layers.values() or not paths <= trace.modules.keys()
    return have_run and (not needs_a_choice or any(map(is_an_embedding, choices_in(trace)[:1])))


def _default_targets(
    name: str, choices: list[Choice], trace: Trace, *, is_pooled: bool
) -> list[Target]:
    chosen = [target_of(choice, name, trace) for choice in choices[:1]]
    likely = []
    with suppress(NeedsTraceError):
        guesses = named.likely_layers(name, trace.modules)
        likely = _traced_targets(
            [replace(each, note=each.note or _BY_NAME) for each in guesses], trace
        )
    # In a model without a projector, `pool=` refers to the encoder's tokens.
    is_flat = bool(chosen) and chosen[0].anchor.ndim == 2
    if is_pooled and is_flat and chosen[0].lacks_a_projector:
        return [*(each for each in likely if _has_tokens(each)), *chosen, *likely]
    return [*chosen, *likely]


def _means_the_tower(name: str, path: str, tower: Value, trace: Trace) -> bool:
    """Return whether a name in `pair=` refers to the tower's embedding.

    It does unless `layers=` gives the name a path, or the module of that name ends the tower.
    """
    if named.is_tower_word(path, trace.modules):
        return True
    ends_it = any(each.anchor in feature_path(tower) for each in _by_path(name, path, trace))
    return path == name and not ends_it


def _by_path(name: str, word: str, trace: Trace) -> list[Target]:
    with suppress(NeedsTraceError):
        return _traced_targets([named.named_layer(name, word, trace.modules)], trace)
    return []


def _traced_targets(layers: list[Layer], trace: Trace) -> list[Target]:
    return [target for layer in layers if (target := named_target(layer, trace))]


def _has_tokens(target: Target) -> bool:
    return any(each.is_float and each.ndim > 2 for each in target.call.outputs.values())
