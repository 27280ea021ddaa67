"""The names that layers are logged under."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._data.sources import TrainingSource
from uniformity_monitor._locate.layers import joint_name
from uniformity_monitor._session.collector import Collector
from uniformity_monitor._session.held_out import FIRST
from uniformity_monitor._session.settings import Settings, logged_names

_T = TypeVar("_T")


@dataclass(frozen=True)
class Keys:
    collector: Collector
    suffix: str
    """Added to the layers' names, where another monitor has taken them."""

    def own(self, name: str, held_out: str = FIRST) -> str:
        """For the values of the monitor's own batches, of the first set or a further one."""
        if held_out != FIRST:
            return f"{name}{self.suffix}_{held_out}"
        return name + self.suffix + (self.collector.source.suffix if self.collector.source else "")

    def of_layer(self, name: str) -> list[str]:
        """Those of the monitor's own batches, in each set and at each width."""
        widths = [name, *filter(None, [self.collector.embedder.narrowed().get(name)])]
        return [self.own(each, held_out) for held_out in self._sets() for each in widths]

    def behind(self, key: str) -> tuple[list[str], str]:
        """The reached layers, and the set, that a key's rows come from."""
        embedder, pair = self.collector.embedder, self.collector.settings.pair
        layers = {name: [name] for name in embedder.reached}
        layers |= {narrow: [name] for name, narrow in embedder.narrowed().items()}
        layers |= {str(joint_name(pair)): list(pair)} if pair else {}
        found = (
            (names, each)
            for each in self._sets()
            for name, names in layers.items()
            if self.own(name, each) == key
        )
        return next(found, ([], FIRST))

    def by_key(self, by_set: Mapping[str, Mapping[str, _T]]) -> dict[str, _T]:
        return {
            self.own(name, held_out): value
            for held_out, own in by_set.items()
            for name, value in own.items()
        }

    def lost(self) -> dict[str, Exception]:
        """Those of the further sets whose latest pass failed, and why."""
        lost, layers = self.collector.further.lost, self.collector.settings.layers
        return {self.own(name, each): error for each, error in lost.items() for name in layers}

    def training(self, name: str) -> str:
        return name + self.suffix + TrainingSource.suffix

    def all_judged(self) -> list[str]:
        return [key for keys in self.judged_by_layer() for key in keys]

    def judged_by_layer(self) -> list[list[str]]:
        return list(map(self._judged, self._judged_names()))

    def stoppers(self) -> list[str]:
        """Those whose alerts may stop the run: of the named layers, in the named sets."""
        named, names = self.collector.settings.stop_on_collapse, self._judged_names()
        first = self.collector.further.first_name
        sets = [each for each in self._sets() if (each or first) in named]
        layers = [name for name in names if name in named]
        if sets and not self.collector.settings.names_a_layer_to_stop():
            layers = names
        narrowed, unverified = self.collector.embedder.narrowed(), self.collector.trust.unverified()
        keys = [self.training(name) for name in layers if name in unverified]
        trusted = [name for name in layers if name not in unverified]
        trusted += [narrowed[name] for name in trusted if name in narrowed]
        return keys + [self.own(name, each) for each in sets or self._sets() for name in trusted]

    def towers(self) -> list[tuple[str, ...]]:
        """For each set, the keys of the two towers and of their pair."""
        pair = self.collector.settings.pair
        names = [*pair, str(joint_name(pair))] if pair else []
        return [tuple(self.own(name, each) for name in names) for each in self._sets() if pair]

    def all(self) -> list[str]:
        return list(
            dict.fromkeys(
                [*self._all_own(), *map(self.training, self.collector.trust.unverified())]
            )
        )

    def require_distinct(self) -> None:
        keys = self._all_own()
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise SetupError(f"Two things would be logged as {twice}. Rename a layer or a set.")

    def _all_own(self) -> list[str]:
        settings = self.collector.settings
        names = logged_names(settings.layers, settings.pair)
        return [key for name in names for key in self.of_layer(name)]

    def _sets(self) -> list[str]:
        return [FIRST, *self.collector.further.names()]

    def _judged_names(self) -> list[str]:
        """The pair of towers counts if both are measured as training runs them."""
        settings, unverified = self.collector.settings, self.collector.trust.unverified()
        has_a_pair = settings.pair and not set(settings.pair) & set(unverified)
        return [*settings.layers, *([str(joint_name(settings.pair))] if has_a_pair else [])]

    def _judged(self, name: str) -> list[str]:
        is_unverified = name in self.collector.trust.unverified()
        return [self.training(name)] if is_unverified else self.of_layer(name)


def suffix_among(own: Settings, earlier: Iterable[Settings]) -> str:
    """What a monitor adds to its layers' names, if earlier ones of the run have taken them."""
    rivals = sum(bool(own.layers.keys() & other.layers.keys()) for other in earlier)
    return f"_{rivals + 1}" if rivals else ""
