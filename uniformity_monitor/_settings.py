"""The arguments that every monitor shares."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.metric_table import BACKBONE
from uniformity_monitor._measure.similarity import Scorer
from uniformity_monitor.rules import Rule

DEFAULT_SAMPLES = 2048
DROPOUT = "dropout"
"""As `augment=`, it asks for two views that differ only by dropout, as in SimCSE."""

FURTHER_NAMES = (BACKBONE, "embedding_2", "embedding_3", "embedding_4", "embedding_5")
Pool = str | Callable[[Any], Tensor]
POOLS = ("mean", "max", "cls", "last", "flatten", "each")


@dataclass(frozen=True, repr=False)
class Recipients:
    """Where `notify=` sends to. It has no repr, since a URL holds a secret."""

    urls: tuple[str, ...] = ()
    function: Callable[[str], object] | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The user's arguments after they have been checked. `UniformityMonitor` describes each."""

    layers: Mapping[str, str | None]
    """Each logged name, with its module's path or None for the online projector."""
    further_names: tuple[str, ...]
    """The names for the layers that may be found beside the projector, if it is to be found."""
    pair: tuple[str, str] | None
    held_out: Iterable[Any] | None
    """One set of batches, or a dict of named sets."""
    views: Callable[[Any], Any] | None
    labels: Callable[[Any], Any] | bool | None
    groups: Callable[[Any], Any] | str | None
    augment: Callable[[Any], Any] | str | None
    forward: Callable[[Any, Any], Any] | None
    pool: Mapping[str, Pool | None]
    similarity: str | Scorer | None
    max_samples: int
    stop_on_collapse: tuple[str, ...]
    """The names of the layers and sets that may stop the run."""
    recover: int
    """The most rollbacks to make."""
    notify: Recipients | None
    rules: tuple[Rule, ...]
    on_alert: Callable[[Alert], object] | None
    extra_metrics: tuple[str, ...]
    embedding_projector: bool
    strict: bool

    @property
    def named_sets(self) -> dict[str, Any]:
        return self.held_out if isinstance(self.held_out, dict) else {}

    @property
    def logged_names(self) -> list[str]:
        """The names of the layers, followed by that of the pair of towers if there is one."""
        return [*self.layers, *([joint_name(self.pair)] if self.pair else [])]

    @property
    def names_a_layer_to_stop(self) -> bool:
        return not set(self.stop_on_collapse).isdisjoint([*self.logged_names, *self.further_names])

    def as_json(self) -> dict[str, object]:
        """Return the settings for a dashboard. Data and functions appear by name only."""
        shown = {field.name: _shown(getattr(self, field.name)) for field in fields(self)}
        del shown["further_names"]
        held_out = None if self.held_out is None else type(self.held_out).__name__
        shown["notify"] = self.notify is not None
        return {**shown, "held_out": held_out, "rules": [repr(rule) for rule in self.rules]}


def joint_name(pair: tuple[str, str]) -> str:
    """Return the name that the matching of two towers is logged under."""
    return "_".join(pair)


def _shown(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _shown(entry) for key, entry in value.items()}
    if callable(value):
        return getattr(value, "__qualname__", type(value).__name__)
    return list(value) if isinstance(value, tuple) else value
