"""Whether each layer's values are training's, and training's own outputs where they are not."""

from typing import Any

from uniformity_monitor._capture.run.embedder import Embedder
from uniformity_monitor._capture.locate.layers import Layer
from uniformity_monitor._capture.run.passes import Captured
from uniformity_monitor._capture.step.buffer import TrainingBuffer
from uniformity_monitor._engine.settings import Settings
from uniformity_monitor._engine.verification import Verdict, held_out_gap
from uniformity_monitor._measure.statistics import Statistics

_FEWEST_ROWS = 64
_OTHER_LOOP = "the validation step gives it other rows than training's route does"


class Proof:
    def __init__(self, embedder: Embedder, settings: Settings, known: dict[str, Verdict]) -> None:
        self.verdicts = dict(known)
        """What the training step showed, on its own batch."""
        self._embedder, self._settings = embedder, settings
        self._gaps: dict[str, str] = {}
        """Why a route that matches training does not on the held-out batches."""
        self._heard: dict[str, bool | None] = {}
        self._buffers: dict[str, TrainingBuffer] = {}

    def compare(self, view: Any) -> None:
        """Hold the verified routes to a held-out view. The model must be isolated."""
        self._gaps = {
            name: held_out_gap(self._embedder, verdict, view)
            for name, verdict in self.verdicts.items()
            if verdict.verified
        }

    def agree(self) -> None:
        self._gaps = self._embedder.runtime.peers.from_rank_zero(lambda: self._gaps)

    def hear(self, agrees: dict[str, bool | None]) -> None:
        """For layers that a validation loop gave, whether the monitor's route gave the same."""
        self._heard = agrees

    def verified(self, name: str) -> bool | None:
        verdict = self.verdicts.get(name)
        own = None if verdict is None else verdict.verified and not self._gaps.get(name)
        agrees = self._heard.get(name, True)
        # A loop that departs from a wrong route may well be right.
        return own if agrees else False if own and agrees is False else None

    def unverified(self) -> list[str]:
        """The layers whose values are not to be judged. The user's own route always is."""
        names = [] if self._settings.forward else self._settings.layers
        return [name for name in names if self.verified(name) is False]

    def covers_the_rest(self) -> bool:
        """Whether training is known to run each layer that the monitor cannot."""
        rest = self._settings.layers.keys() - self._embedder.reached.keys()
        return all(
            name in self.verdicts and self.verdicts[name].verified is not None for name in rest
        )

    def parting(self, name: str) -> str:
        return self.verdicts[name].parting or self._gaps.get(name) or _OTHER_LOOP

    def describe(self, layer: Layer) -> str:
        reached, verified = self._embedder.reached.get(layer.name), self.verified(layer.name)
        what = f"{layer.name} is {layer}" + (f", {layer.note}" if layer.note else "")
        if reached is None:
            return what
        if verified is None:
            doubt = ", a guess: set forward= if training differs" * reached.route.guessed
            result = f"not compared with a training step{doubt}"
        elif verified:
            result = "verified against a training step"
        elif self._settings.forward:
            result = f"taken at your word, although {self.parting(layer.name)}"
        else:
            result = "unverified"
        how = filter(None, [f"d={reached.width}", reached.note, f"by {reached.route.text}", result])
        return f"{what} ({', '.join(how)})"

    def explain(self, name: str, key: str, training_key: str) -> str:
        """The message of an `unverified` alert."""
        verdict = self.verdicts[name]
        sentences = [f"The monitor's pass differs from training: {self.parting(name)}."]
        if key != training_key and name in self._embedder.reached:
            sentences.append(f"Its values are logged under {key}, but are not judged.")
        sentences.append(
            f"Training's own outputs are logged under {training_key}, and are judged, "
            "with no baseline."
            if verdict.can_be_tapped
            else "It cannot be read inside a compiled module, so nothing is judged."
        )
        if verdict.remedy:
            sentences.append(f"This matches training: forward={verdict.remedy}")
        else:
            now = f" The monitor runs lambda m, x: {verdict.layer.route}" * bool(
                verdict.layer.route
            )
            sentences.append(f"Set forward= to a function that runs it as training does.{now}")
        return " ".join(sentences)

    def listen(self, calls: float) -> None:
        """Keep the rows of the next calls that training makes to the unverified layers."""
        embedder = self._embedder
        for name in self.unverified():
            verdict, budget = self.verdicts[name], self._settings.max_samples
            if not verdict.can_be_tapped:
                continue
            if name not in self._buffers:
                rows = range(*map(embedder.runtime.peers.share, (_FEWEST_ROWS, budget)))
                pool = embedder.pools[name]
                self._buffers[name] = TrainingBuffer(
                    verdict.layer, pool, rows, trains=verdict.trains
                )
            self._buffers[name].listen(embedder.modules[verdict.layer.path], calls)

    def pause(self) -> None:
        for buffer in self._buffers.values():
            buffer.pause()

    def take(self) -> Captured:
        """What training gave since the last check, which may be nothing."""
        captured = {
            name: Statistics(self._embedder.runtime.peers.rank) for name in self.unverified()
        }
        for name in captured.keys() & self._buffers.keys():
            if (rows := self._buffers[name].take()) is not None:
                captured[name].add(rows)
        return captured
