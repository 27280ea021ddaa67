"""Whether each layer's values are training's, and the words for that."""

from contextlib import suppress
from typing import Any

from uniformity_monitor._embed.embedder import Embedder
from uniformity_monitor._locate import likeness
from uniformity_monitor._locate.layers import Layer
from uniformity_monitor._locate.step_routes import Located, StepRoutes
from uniformity_monitor._session.settings import Settings
from uniformity_monitor._torch.containers import outline

_OTHER_LOOP = "the validation step gives it other rows than training's route does"


class Trust:
    """A route is proven on training's batch. The held-out batches must bear that out."""

    def __init__(self, embedder: Embedder, settings: Settings, step_routes: StepRoutes) -> None:
        self.step_routes = step_routes
        self.agreeing: dict[str, bool | None] = {}
        """For layers that a validation loop gave, whether the monitor's route gave the same."""
        self._embedder, self._settings = embedder, settings
        self._gaps: dict[str, str] = {}

    def hold_to(self, view: Any) -> None:
        """A collective: note where a held-out view is unlike what the routes were proven on."""
        located = self.step_routes.located
        self._gaps = self._embedder.runtime.peers.from_rank_zero(
            lambda: {name: self._gap(each, view) for name, each in located.items() if each.verified}
        )

    def verified(self, name: str) -> bool | None:
        located, agrees = self.step_routes.located.get(name), self.agreeing.get(name, True)
        own = located.verified if located else None
        if self._gaps.get(name):
            own = False
        if agrees:
            return own
        # A loop that departs from a wrong route may well be right.
        return False if own and agrees is False else None

    def unverified(self) -> list[str]:
        """The layers whose values are not to be judged. The user's own route always is."""
        names = [] if self._settings.forward else self._settings.layers
        return [name for name in names if self.verified(name) is False]

    def training_covers_the_rest(self) -> bool:
        """Whether training's own outputs can be judged for each layer that has no route."""
        rest = self._settings.layers.keys() - self._embedder.reached.keys()
        located = [self.step_routes.located.get(name) for name in rest]
        return not self._settings.forward and all(e and e.verified is not None for e in located)

    def describe(self, layer: Layer) -> str:
        what = f"{layer.name} is {layer}" + (f", {layer.note}" if layer.note else "")
        reached = self._embedder.reached.get(layer.name)
        if reached is None:
            return what
        route = self._embedder.text_of(reached.route, layer.name)
        how = f"d={reached.width}", reached.note, f"by {route}", self._standing(layer.name)
        return f"{what} ({', '.join(filter(None, how))})"

    def explain(self, name: str, key: str, training_key: str) -> str:
        """The message of an `unverified` alert."""
        sentences = [f"The monitor's pass differs from training: {self._doubt(name)}."]
        if key != training_key and name in self._embedder.reached:
            sentences.append(f"Its values are logged under {key}, but are not judged.")
        if self.step_routes.located[name].can_be_tapped:
            sentences.append(
                f"Training's own outputs are logged under {training_key}, and are judged, with no "
                "baseline."
            )
        else:
            sentences.append("It cannot be read inside a compiled module, so nothing is judged.")
        sentences.append(
            "Give held_out= batches like training's, or set forward= to a function that runs the "
            "layer on them as training would."
        )
        return " ".join(sentences)

    def cautions(self) -> dict[str, str]:
        """What the user must know beyond the printed line, by topic."""
        cautions = {
            f"{name} is random": (
                f"{each.layer} draws random numbers in eval mode too, so {name} is measured with "
                "that noise, with the same draws at every check. Set forward= to a function that "
                "runs it without them."
            )
            for name, each in self.step_routes.located.items()
            if each.is_random
        }
        if towers := self.step_routes.unwatched_towers:
            cautions["towers"] = (
                "The loss compares two towers, and only one is watched. Either can collapse "
                f'alone, so set pair=("{towers[0]}", "{towers[1]}") to watch both.'
            )
        return cautions

    def _standing(self, name: str) -> str:
        located, verified = self.step_routes.located.get(name), self.verified(name)
        if verified:
            return "verified against a training step"
        if verified is False:
            word = f"taken at your word, although {self._doubt(name)}"
            return word if self._settings.forward else "unverified"
        if located and located.doubt:
            return f"not verified, since {located.doubt}"
        is_doubtful = self._embedder.reached[name].route.is_doubtful
        advice = ", a guess: set forward= if training differs" if is_doubtful else ""
        return f"not compared with a training step{advice}"

    def _doubt(self, name: str) -> str:
        return self.step_routes.located[name].doubt or self._gaps.get(name) or _OTHER_LOOP

    def _gap(self, located: Located, view: Any) -> str:
        reached = self._embedder.reached.get(located.layer.name)
        if reached is None or (located.route and reached.route is not located.route):
            return f"training's route cannot take the held-out view, {outline(view)}"
        for expected in located.expected:
            with suppress(KeyError):
                moments = likeness.moments_of(expected.entry.read(view))
                if gap := likeness.gap(expected.moments, moments):
                    return f"{expected.place} {gap}"
        return ""
