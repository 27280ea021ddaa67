"""The keys that layers are logged under, such as `projector` or `projector_train`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._settings import Settings, joint_name

FIRST = ""
"""In a dict of sets, the key of the first one, whose logged keys do not carry its name."""
TRAINING_SUFFIX = "_train"


@dataclass(frozen=True)
class Keys:
    settings: Settings
    suffix: str
    set_suffixes: Mapping[str, str]
    first_set_name: str
    truncated: Mapping[str, str]
    """For each layer with a Matryoshka width, the name of its leading columns."""
    unverified: Sequence[str]

    def of(self, name: str, set_key: str = FIRST) -> str:
        """Return the key for a layer's embeddings of one set."""
        return name + self.suffix + self.set_suffixes[set_key]

    def of_training(self, name: str) -> str:
        """Return the key for the outputs that training itself gives an unverified layer."""
        return name + self.suffix + TRAINING_SUFFIX

    def of_layer(self, name: str) -> list[str]:
        """Return a layer's keys for every set and width."""
        widths = [name, *([self.truncated[name]] if name in self.truncated else [])]
        return [self.of(each, set_key) for set_key in self.set_suffixes for each in widths]

    def origin(self, key: str) -> tuple[list[str], str]:
        """Return the layers and the set that a key's embeddings come from."""
        layers = {name: [name] for name in self.settings.layers}
        layers |= {truncated: [name] for name, truncated in self.truncated.items()}
        if pair := self.settings.pair:
            layers[joint_name(pair)] = list(pair)
        for set_key in self.set_suffixes:
            for name, names in layers.items():
                if self.of(name, set_key) == key:
                    return names, set_key
        return [], FIRST

    @cached_property
    def logged(self) -> list[str]:
        return list(dict.fromkeys([*self._of_sets, *map(self.of_training, self.unverified)]))

    @property
    def judged_by_layer(self) -> list[list[str]]:
        return [
            [self.of_training(name)] if name in self.unverified else self.of_layer(name)
            for name in self._judged_names
        ]

    @cached_property
    def judged(self) -> list[str]:
        return [key for keys in self.judged_by_layer for key in keys]

    @cached_property
    def stoppers(self) -> list[str]:
        """The keys whose alerts may stop the run: those of the named layers, in the named sets."""
        named = self.settings.stop_on_collapse
        sets = [key for key in self.set_suffixes if (key or self.first_set_name) in named]
        layers = [name for name in self._judged_names if name in named]
        if sets and not self.settings.names_a_layer_to_stop:
            layers = self._judged_names
        keys = [self.of_training(name) for name in layers if name in self.unverified]
        trusted = [name for name in layers if name not in self.unverified]
        trusted += [self.truncated[name] for name in trusted if name in self.truncated]
        return keys + [self.of(name, key) for key in sets or self.set_suffixes for name in trusted]

    @property
    def towers(self) -> dict[str, tuple[str, str]]:
        """For each set, the key of the pair of towers, with the keys of the two towers."""
        if not (pair := self.settings.pair):
            return {}
        return {
            self.of(joint_name(pair), key): (self.of(pair[0], key), self.of(pair[1], key))
            for key in self.set_suffixes
        }

    def require_distinct(self) -> None:
        keys = self._of_sets
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise SetupError(f"Two things would be logged as {twice}. Rename a layer or a set.")

    @property
    def _of_sets(self) -> list[str]:
        return [key for name in self.settings.logged_names for key in self.of_layer(name)]

    @property
    def _judged_names(self) -> list[str]:
        """The pair of towers is judged only if both towers are."""
        has_both = set(self.settings.pair or ()).isdisjoint(self.unverified)
        return self.settings.logged_names if has_both else list(self.settings.layers)
