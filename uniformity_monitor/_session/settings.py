"""The arguments that both monitors share, checked once."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._core.metric_table import ON_REQUEST
from uniformity_monitor._data.batch import Reader
from uniformity_monitor._data.loaders import as_batches
from uniformity_monitor._data.views import INPUT_KEYS, MASK_KEY
from uniformity_monitor._embed.dropout import DROPOUT
from uniformity_monitor._embed.outputs import POOLS, Pool
from uniformity_monitor._locate.layers import OWN_OUTPUT, TowerName, joint_name
from uniformity_monitor._measure.similarity import Scorer, why_unusable
from uniformity_monitor.report import Alert
from uniformity_monitor.rules import Rule, default_rules
from uniformity_monitor.rules._episodes import require_rules

DEFAULT_SAMPLES = 2048

Layers = str | Sequence[str] | Mapping[str, str] | None

_LONGEST_NAME = 200


@dataclass(frozen=True, kw_only=True)
class Settings:
    layers: Mapping[str, str | None]
    """Each logged name, and its module's path or None for the online projector."""
    pair: tuple[str, str] | None
    held_out: Iterable[Any] | None
    """One set, or a dict of named ones."""
    views: Callable[[Any], Any] | None
    labels: Callable[[Any], Any] | bool | None
    groups: Callable[[Any], Any] | str | None
    augment: Callable[[Any], Any] | str | None
    forward: Callable[[Any, Any], Any] | None
    pool: Mapping[str, Pool | None]
    similarity: str | Scorer | None
    max_samples: int
    stop_on_collapse: tuple[str, ...]
    """The layers and the sets that may stop the run."""
    rules: tuple[Rule, ...]
    on_alert: Callable[[Alert], object] | None
    extra_metrics: tuple[str, ...]
    embedding_projector: bool
    strict: bool

    @staticmethod
    def of(arguments: Mapping[str, Any], *, finds_sets: bool = False) -> Settings:
        """Settings from a monitor's arguments by name, or an error that says which is wrong.

        If the front end `finds_sets` of its own, their names are not known yet.
        """
        given = {field.name: arguments[field.name] for field in fields(Settings)}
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
        stoppers = given["stop_on_collapse"]
        if isinstance(stoppers, bool):
            stoppers = logged_names(layers, pair) if stoppers else []
        given |= {
            "layers": layers,
            "pair": pair,
            "held_out": _sets(given["held_out"]),
            "pool": _pools(given["pool"], layers),
            "stop_on_collapse": tuple(_listed(stoppers)),
            "rules": _rules(given["rules"]),
            "extra_metrics": _among(given["extra_metrics"], ON_REQUEST, "extra_metrics"),
        }
        settings = Settings(**given)
        if settings.held_out is not None or not finds_sets:
            settings.require_stoppers_among(settings.named_sets())
        return settings

    def named_sets(self) -> dict[str, Any]:
        return self.held_out if isinstance(self.held_out, dict) else {}

    def require_stoppers_among(self, sets: Iterable[str]) -> None:
        allowed = [*logged_names(self.layers, self.pair), *sets]
        _among(self.stop_on_collapse, allowed, "stop_on_collapse")

    def names_a_layer_to_stop(self) -> bool:
        return bool({*self.stop_on_collapse} & {*logged_names(self.layers, self.pair)})

    def reader(self) -> Reader:
        gathers = self.forward is None and not callable(self.augment)
        towers = self.pair is not None
        return Reader(self.views, self.labels, gathers, towers, groups=self.groups)

    def as_json(self) -> dict[str, object]:
        """For a dashboard. Data and functions appear by name only."""
        shown = {field.name: _shown(getattr(self, field.name)) for field in fields(self)}
        held_out = None if self.held_out is None else type(self.held_out).__name__
        return {**shown, "held_out": held_out, "rules": [repr(rule) for rule in self.rules]}


def require_rate(value: object) -> float | None:
    """`resume_lr=`."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise SetupError(f"resume_lr= must be a learning rate above 0, got {value!r}.")
    return float(value)


def require_count(value: object, name: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise SetupError(f"{name}= must be a whole number of at least {least}, got {value!r}.")


def is_loggable(name: object) -> bool:
    """Whether `{name}/vne` is a key that loggers accept. MLflow reads it as a relative path."""
    return (
        isinstance(name, str)
        and len(name) <= _LONGEST_NAME
        and not name.startswith("..")
        and not {"", ".", ".."} & set(name.split("/"))
    )


def logged_names(layers: Iterable[str], pair: tuple[str, str] | None) -> list[str]:
    return [*layers, *filter(None, [joint_name(pair)])]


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
    names = _listed(pair)
    if len(names) != 2 or not all(isinstance(name, str) for name in names) or len(set(names)) < 2:
        raise SetupError(f'pair= must be two names, such as ("image", "text"), got {pair!r:.100}.')
    layers = _named_layers({name: TowerName(name) for name in names} if given is None else given)
    first, second = _among(names, layers, "pair")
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
    paths = list(layers.values()) if isinstance(layers, Mapping) else _listed(layers)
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
    _among(list(given), names, "pool")
    for value in given.values():
        if not callable(value) and value not in (None, *POOLS):
            raise SetupError(f"pool= must be one of {POOLS} or a function, got {value!r}.")
    return {name: given.get(name) for name in names}


def _rules(rules: Iterable[Rule] | None) -> tuple[Rule, ...]:
    try:
        return tuple(require_rules(default_rules() if rules is None else _listed(rules)))
    except (TypeError, ValueError) as error:
        raise SetupError(f"rules= is not usable. {error}") from error


def _among(given: object, allowed: Iterable[str], argument: str) -> tuple[str, ...]:
    names = tuple(_listed(given))
    for name in names:
        if name not in allowed:
            raise SetupError(f"{argument}= names {name!r}, which is not one of {list(allowed)}.")
    return names


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _shown(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _shown(entry) for key, entry in value.items()}
    if callable(value):
        return getattr(value, "__qualname__", type(value).__name__)
    return list(value) if isinstance(value, tuple) else value
