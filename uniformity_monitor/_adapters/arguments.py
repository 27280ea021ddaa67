"""Check the arguments of a monitor, and turn them into Settings."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._core.metric_table import ON_REQUEST
from uniformity_monitor._data.loaders import as_batches
from uniformity_monitor._data.views import INPUT_KEYS, MASK_KEY
from uniformity_monitor._embed.layer import OWN_OUTPUT
from uniformity_monitor._locate.layers import TowerName
from uniformity_monitor._measure.similarity import why_unusable
from uniformity_monitor._settings import (
    DEFAULT_SAMPLES,
    DROPOUT,
    FURTHER_NAMES,
    POOLS,
    Pool,
    Settings,
    joint_name,
)
from uniformity_monitor._sinks.notifier import recipients_of
from uniformity_monitor.rules import Rule, default_rules
from uniformity_monitor.rules._episodes import require_rules

Layers = str | Sequence[str] | Mapping[str, str] | None

_LONGEST_NAME = 200
_USUAL_ROLLBACKS = 3
_DEFAULTS: Mapping[str, Any] = {
    "max_samples": DEFAULT_SAMPLES,
    "stop_on_collapse": False,
    "recover": False,
    "extra_metrics": (),
    "embedding_projector": False,
    "strict": False,
}
"""For the arguments that a monitor does not take. Any other is then None."""


def parse_settings(arguments: Mapping[str, Any], *, finds_sets: bool = False) -> Settings:
    """Return the Settings for a monitor's arguments, or raise an error that names the wrong one.

    Set `finds_sets` if the adapter may find named sets later, which `stop_on_collapse` may name.
    """
    given = {f.name: arguments.get(f.name, _DEFAULTS.get(f.name)) for f in fields(Settings)}
    layers, pair = _layers_and_pair(given["layers"], given["pair"])
    require_count(given["max_samples"], "max_samples", least=2)
    for name in ("views", "augment", "forward", "on_alert"):
        by_dropout = name == "augment" and given[name] == DROPOUT
        if given[name] is not None and not callable(given[name]) and not by_dropout:
            raise SetupError(f"{name}= must be a function, got {given[name]!r}.")
    if not (given["labels"] is None or given["labels"] is False or callable(given["labels"])):
        raise SetupError(
            "labels= must be a function from a batch to its labels, None to find them or False "
            f"to ignore them, got {given['labels']!r:.100}."
        )
    if not (
        given["groups"] is None or isinstance(given["groups"], str) or callable(given["groups"])
    ):
        raise SetupError(
            "groups= must be a function from a batch to each sample's group, or the name of a "
            f"column, got {given['groups']!r:.100}."
        )
    if why := why_unusable(given["similarity"]):
        raise SetupError(why)
    recover = _USUAL_ROLLBACKS if given["recover"] is True else given["recover"] or 0
    require_count(recover, "recover", least=0)
    stoppers = given["stop_on_collapse"] or bool(recover)
    given |= {
        "recover": recover,
        "notify": recipients_of(given["notify"]),
        "layers": layers,
        "further_names": FURTHER_NAMES if None in layers.values() else (),
        "pair": pair,
        "held_out": _sets(given["held_out"]),
        "pool": _pools(given["pool"], layers),
        "rules": _rules(given["rules"]),
        "extra_metrics": _all_among(given["extra_metrics"], ON_REQUEST, "extra_metrics"),
    }
    settings = Settings(**given)
    if isinstance(stoppers, bool):
        stoppers = settings.logged_names if stoppers else []
    settings = replace(settings, stop_on_collapse=tuple(_as_list(stoppers)))
    if settings.held_out is not None or not finds_sets:
        require_known_stoppers(settings, settings.named_sets)
    return settings


def require_known_stoppers(settings: Settings, set_names: Iterable[str]) -> None:
    """Raise if `stop_on_collapse` names something that is neither a layer nor one of the sets."""
    known = [*settings.logged_names, *settings.further_names, *set_names]
    _all_among(settings.stop_on_collapse, known, "stop_on_collapse")


def require_learning_rate(value: object) -> float | None:
    """Return `resume_lr=` as a float, or raise if it is not a valid learning rate."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise SetupError(f"resume_lr= must be a learning rate above 0, got {value!r}.")
    return float(value)


def require_count(value: object, name: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise SetupError(f"{name}= must be a whole number of at least {least}, got {value!r}.")


def is_loggable(name: object) -> bool:
    """Return whether loggers accept the key `{name}/vne`. MLflow reads it as a relative path."""
    return (
        isinstance(name, str)
        and len(name) <= _LONGEST_NAME
        and not name.startswith("..")
        and not {"", ".", ".."} & set(name.split("/"))
    )


def _sets(held_out: Any) -> Any:
    if not isinstance(held_out, Mapping):
        return None if held_out is None else as_batches(held_out)
    if not held_out or not all(map(is_loggable, held_out)):
        raise SetupError(
            'A dict as held_out= names several sets, as in {"domain": …, "general": …}, and each '
            f"name must be text that can end a logged key. Got the names {list(held_out)!r:.100}."
        )
    if held_out.keys() & {*INPUT_KEYS, MASK_KEY}:
        raise SetupError(
            f"held_out= is one batch, with the entries {list(held_out)!r:.100}. A dict names "
            "several sets. Give a DataLoader, a Dataset or a list of batches."
        )
    return {name: as_batches(data) for name, data in held_out.items()}


def _layers_and_pair(
    given: Layers, pair: Any
) -> tuple[dict[str, str | None], tuple[str, str] | None]:
    if pair is None:
        return _named_layers(given), None
    names = _as_list(pair)
    if len(names) != 2 or not all(isinstance(name, str) for name in names) or len(set(names)) < 2:
        raise SetupError(f'pair= must be two names, such as ("image", "text"), got {pair!r:.100}.')
    layers = _named_layers({name: TowerName(name) for name in names} if given is None else given)
    first, second = _all_among(names, layers, "pair")
    if layers[first] == layers[second]:
        raise SetupError(
            "pair= needs two different layers. For one network and two inputs, set views= instead."
        )
    if joint_name((first, second)) in layers:
        raise SetupError(f"The pair is logged as {first}_{second}. Rename the layer of that name.")
    return layers, (first, second)


def _named_layers(layers: Layers) -> dict[str, str | None]:
    if layers is None:
        return {"projector": None}
    paths = list(layers.values()) if isinstance(layers, Mapping) else _as_list(layers)
    if not paths or not all(isinstance(path, str) for path in paths):
        raise SetupError(
            'layers= must be a dotted module path such as "projector", a list of them, or a '
            f"mapping from names to them, got {layers!r:.200}."
        )
    if not isinstance(layers, Mapping):
        layers = {
            re.sub(r"\[['\"]?(.+?)['\"]?\]", r".\1", path) or OWN_OUTPUT: path for path in paths
        }
    for name in layers:
        if not is_loggable(name):
            raise SetupError(
                f"{name!r} cannot begin a logged key. Name the layer with "
                f'layers={{"projector": {layers[name]!r}}}.'
            )
    return dict(layers)


def _pools(pool: Pool | Mapping[str, Pool] | None, names: Iterable[str]) -> dict[str, Pool | None]:
    given = dict(pool) if isinstance(pool, Mapping) else dict.fromkeys(names, pool)
    _all_among(list(given), names, "pool")
    for value in given.values():
        if not callable(value) and value not in (None, *POOLS):
            raise SetupError(f"pool= must be one of {POOLS} or a function, got {value!r}.")
    return {name: given.get(name) for name in names}


def _rules(rules: Iterable[Rule] | None) -> tuple[Rule, ...]:
    try:
        return tuple(require_rules(default_rules() if rules is None else _as_list(rules)))
    except (TypeError, ValueError) as error:
        raise SetupError(f"rules= is not usable. {error}") from error


def _all_among(given: object, allowed: Iterable[str], argument: str) -> tuple[str, ...]:
    names = tuple(_as_list(given))
    for name in names:
        if name not in allowed:
            raise SetupError(f"{argument}= names {name!r}, which is not one of {list(allowed)}.")
    return names


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
