"""Runs made from formulas, and what the default rules say of them."""

import math
from dataclasses import dataclass, field, replace
from random import Random

from tests.rules.scripted import report, stamped
from uniformity_monitor.rules import replay
from uniformity_monitor.rules._history import Track
from uniformity_monitor.rules._verdict import verdict_inputs

ROWS, CLASSES = 512, 5
CHANCE = {"knn_accuracy": 1 / CLASSES, "view_retrieval": 0.013}

# The evidence that a monitor gathers of each kind of loss.
_LOSS = {"needed_dims": 256, "supervised": 0, "compares_embeddings": 1, "ignores_mean": 0}
CONTRASTIVE = {**_LOSS, "ignores_scale": 1}
DOT_PRODUCT = {**_LOSS, "ignores_scale": 0}
BARLOW = {**CONTRASTIVE, "ignores_mean": 1}
CLASSIFIER = {**DOT_PRODUCT, "needed_dims": 9, "supervised": 1, "compares_embeddings": 0}
VAE = {**DOT_PRODUCT, "compares_embeddings": 0, "latent_dims": 256}


@dataclass(frozen=True)
class State:
    """What a layer is like at one check. A measure that is None is not measured."""

    rank: float
    spread: float = 1.0
    knn_accuracy: float | None = None
    view_retrieval: float | None = None
    view_distance: float = 0.1
    majority: float = CHANCE["knn_accuracy"]
    size: float = 1.0
    non_zero: float = 1.0

    def report(self, **reference):
        plain = report(self.rank, self.spread, round(ROWS * self.non_zero), 256)
        scores = {name: getattr(self, name) for name in CHANCE if getattr(self, name) is not None}
        chance = {name: (CHANCE | {"knn_accuracy": self.majority})[name] for name in scores}
        if self.view_retrieval is not None:
            scores["alignment"] = 2 * self.spread * self.view_distance
        scores["mean_norm"] = self.size / math.sqrt(self.spread or 1)
        if self.non_zero < 1:
            scores["zero_rows"] = ROWS - plain.n_samples
        return replace(
            plain,
            metrics={**plain.metrics, **scores},
            reference={**plain.reference, **chance, **reference},
        )


@dataclass(frozen=True)
class Run:
    start: State | None
    states: list[State]
    pretrained: bool = False
    steps: int = 100
    checks_an_epoch: int = 1
    evidence: dict = field(default_factory=dict)
    rising: int = 0
    """The checks at which the learning rate is still warming up."""

    @property
    def baseline(self):
        spike = 2.0 if self.pretrained else 1.0
        return self.start and replace(self.start.report(weight_spike=spike), epoch=0, step=0)

    @property
    def reports(self):
        reports = [
            state.report(**self.evidence, lr_rising=index < self.rising)
            for index, state in enumerate(self.states)
        ]
        return stamped(reports, self.steps, self.checks_an_epoch)

    @property
    def alerts(self):
        return replay(self.reports, baseline=self.baseline)

    @property
    def severities(self):
        return [alert.severity for alert in self.alerts]

    @property
    def events(self):
        """Each alert's severity, with its check counted from 1."""
        return [(alert.severity, alert.step // self.steps) for alert in self.alerts]

    @property
    def stop(self):
        return next((check for severity, check in self.events if severity == "critical"), None)

    @property
    def status(self):
        history = Track(self.reports, self.baseline).history()
        return verdict_inputs(self.alerts, {"projector": history}).verdict().status

    def up_to(self, checks):
        return replace(self, states=self.states[:checks])


def after(sound, changed, evidence):
    """The events of a run from scratch that changes after 8 checks, counted from that change."""
    run = Run(None, [sound] * 8 + [changed] * 8, evidence=evidence)
    return [(severity, check - 8) for severity, check in run.events]


def random_run(seed):
    """A few spells of holding, drifting or jumping, from any kind of start."""
    draw = Random(seed)
    measured = [name for name in CHANCE if draw.random() < 0.5]

    def between(low, high):
        return math.exp(draw.uniform(math.log(low), math.log(high)))

    def any_state():
        spread = draw.choice([between(1e-9, 1e-3), between(1e-3, 1), *[between(0.6, 1)] * 3])
        scores = {name: draw.choice([1.0, draw.uniform(CHANCE[name], 1)]) for name in measured}
        return State(between(1, 250), spread, view_distance=between(0.02, 1), **scores)

    def towards(state, goal, share):
        names = ["rank", "spread", "view_distance", *measured]
        pairs = {name: (getattr(state, name), getattr(goal, name)) for name in names}
        return State(**{name: a ** (1 - share) * b**share for name, (a, b) in pairs.items()})

    start, states = any_state(), []
    for _ in range(draw.randint(1, 4)):
        last, checks = states[-1] if states else start, draw.randint(1, 10)
        goal = towards(last, any_state(), draw.choice([0, 0.1, 0.5, 1]))
        ramp = draw.choice([1, checks])
        states += [towards(last, goal, min((i + 1) / ramp, 1)) for i in range(checks)]
    cadence = draw.choice([(100, 1), (100, 1), (8, 1000), (500, 1000)])
    run = Run(start if draw.random() < 0.85 else None, states, draw.random() < 0.4, *cadence)
    evidence = draw.choice([{}, {}, CONTRASTIVE, CONTRASTIVE, DOT_PRODUCT, BARLOW, CLASSIFIER])
    return replace(run, evidence=evidence, rising=draw.choice([0, 0, 8]))
