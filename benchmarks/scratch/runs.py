"""The benchmark's runs. A label follows from how a run is built, never from how it went."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from benchmarks.detection.store import run_name
from uniformity_monitor import Report

GUARDS = {
    "simclr": ("no_negatives",),
    "byol": ("no_predictor",),
    "simsiam": ("no_stop_gradient", "no_predictor"),
    "vicreg": ("no_covariance", "no_variance"),
    "barlow": ("no_redundancy",),
    "align_uniform": ("no_uniformity",),
    "wmse": ("no_whitening",),
    "swav": ("no_sinkhorn",),
    "dino": ("no_centring",),
}
TUNING_METHODS = ("simclr", "byol", "simsiam", "vicreg", "barlow")
NEW_METHODS = tuple(method for method in GUARDS if method not in TUNING_METHODS)
# These methods are known to depend on BatchNorm, so without it no outcome is certain.
NEED_BATCHNORM = ("byol", "simsiam")
# After a change to the rules, move TEST_SEED to SEEN_SEEDS and train a fresh round.
SEEN_SEEDS, TEST_SEED = (100, 1000, 2000, 3000, 4000), 5000
_FIRST_ROUND_WITH_TRANSFORMERS = 3000


@dataclass(frozen=True)
class Run:
    """One training run. `fault` is applied from the start of epoch `fault_epoch`."""

    dataset: str
    method: str
    encoder: str = "mlp"
    batchnorm: bool = True
    dim: int = 128
    epochs: int = 20
    optimiser: str = "adam"
    warmup_epochs: int = 0
    restart_epochs: int = 0
    temperature: float = 0.2
    every_n_steps: int = 0
    fault: str = ""
    fault_epoch: int = 0
    seed: int = 0

    @property
    def name(self) -> str:
        return run_name(self)

    @property
    def split(self) -> str:
        """The rules were tuned on "tune", revised after "seen", and then scored on "test"."""
        if self.seed >= TEST_SEED:
            return "test"
        return "tune" if self.dataset == "fashion" and self.method in TUNING_METHODS else "seen"

    @property
    def label(self) -> str:
        if self.fault:
            return "ambiguous" if self.fault.startswith("mild") else "collapsing"
        return "ambiguous" if self.method in NEED_BATCHNORM and not self.batchnorm else "healthy"

    def onset(self, checks: Sequence[Report]) -> int | None:
        """Return the index of the first check after the fault, or None if there is no fault."""
        faulty = (i for i, report in enumerate(checks) if (report.epoch or 0) >= self.fault_epoch)
        return next(faulty) if self.fault else None


def labelled(split: str) -> list[Run]:
    """Return the healthy and the collapsing runs of a split."""
    return [run for run in RUNS if run.split == split and run.label != "ambiguous"]


def last_seen() -> list[Run]:
    """Return the round of seeds before the test's, on which the last release was scored."""
    return [run for run in labelled("seen") if run.seed >= SEEN_SEEDS[-1]]


def textbook_runs() -> list[Run]:
    """Five methods with and without their guards: 7 healthy and 8 collapsing runs."""
    simclr = Run("fashion", "simclr")
    return [
        *(Run("fashion", method) for method in TUNING_METHODS),
        replace(simclr, dim=1024),
        replace(simclr, temperature=1.0),
        *(Run("fashion", m, fault=guard) for m in TUNING_METHODS for guard in GUARDS[m]),
        replace(simclr, fault="no_negatives", fault_epoch=10),
    ]


def _tuning_runs() -> list[Run]:
    def run(method: str, **settings: object) -> Run:
        return replace(Run("fashion", method, seed=1), **settings)

    return [
        run("simsiam", optimiser="sgd"),
        run("byol", optimiser="sgd"),
        run("simsiam", encoder="conv"),
        run("byol", encoder="conv"),
        run("simclr", encoder="conv", batchnorm=False, warmup_epochs=20, epochs=25),
        run("vicreg", batchnorm=False, warmup_epochs=25, epochs=30),
        run("barlow", batchnorm=False, optimiser="sgd"),
        run("simsiam", warmup_epochs=25, epochs=40),
        run("byol", warmup_epochs=25, epochs=40),
        run("simsiam", dim=8),
        run("byol", dim=16, restart_epochs=8),
        run("simclr", dim=8, temperature=1.0),
        run("simsiam", dim=512),
        run("simsiam", epochs=100),
        run("simsiam", every_n_steps=2, epochs=10),
        run("simclr", every_n_steps=2, epochs=8, batchnorm=False, warmup_epochs=6),
        run("simsiam", batchnorm=False),
        run("byol", batchnorm=False),
        run("simclr", batchnorm=False, fault="no_negatives"),
        run("vicreg", batchnorm=False, fault="no_variance"),
        run("vicreg", encoder="conv", fault="no_variance"),
        run("simsiam", optimiser="sgd", fault="no_stop_gradient"),
        run("simsiam", fault="no_stop_gradient", fault_epoch=8, epochs=30),
        run("byol", fault="no_predictor", fault_epoch=8, epochs=30),
        run("vicreg", fault="no_covariance", fault_epoch=8, epochs=30),
        run("barlow", fault="no_redundancy", fault_epoch=8, epochs=30),
        run("simsiam", every_n_steps=2, epochs=10, fault="no_predictor"),
        run("simclr", batchnorm=False, fault="high_learning_rate", fault_epoch=8),
        run("vicreg", optimiser="sgd", fault="divergence", fault_epoch=8, epochs=14),
        run("simclr", fault="weight_decay", fault_epoch=8),
        run("byol", fault="weight_decay"),
        run("barlow", fault="unpaired_views", fault_epoch=8),
        run("simsiam", fault="mild_learning_rate"),
        run("simclr", fault="mild_weight_decay"),
    ]


def _transformer_runs() -> list[Run]:
    runs = []
    for method in ("simclr", "vicreg", "barlow", "byol"):
        base = Run("digits", method, "vit", dim=64, epochs=30, warmup_epochs=8)
        scaled = replace(base, encoder="vit_layerscale", batchnorm=method in NEED_BATCHNORM)
        runs += [base, scaled, replace(base, fault=GUARDS[method][0], fault_epoch=14, epochs=40)]
    return runs


def _test_runs(first_seed: int) -> list[Run]:
    pairs = [("digits", method) for method in GUARDS] + [("fashion", m) for m in NEW_METHODS]
    hard = cycle(
        [
            {"warmup_epochs": 30, "epochs": 40},
            {"dim": 8},
            {"restart_epochs": 10, "optimiser": "sgd"},
            {"every_n_steps": 2, "epochs": 12},
            {"dim": 1024, "epochs": 20},
        ]
    )
    accidents = cycle(
        [
            {"fault": "high_learning_rate", "batchnorm": False},
            {"fault": "weight_decay"},
            {"fault": "divergence", "optimiser": "sgd"},
        ]
    )
    runs = []
    for dataset, method in pairs:
        base = Run(dataset, method, epochs=30)
        first, last = GUARDS[method][0], GUARDS[method][-1]
        runs += [
            replace(base, encoder="conv", dim=64),
            replace(base, batchnorm=False, dim=32),
            replace(base, **next(hard)),
            replace(base, fault=first, encoder="conv", dim=64),
            replace(base, fault=last, batchnorm=method in NEED_BATCHNORM, dim=32),
            replace(base, fault=last, fault_epoch=10, epochs=40),
            replace(base, fault_epoch=10, epochs=20, **next(accidents)),
        ]
    runs += [Run("digits", method, epochs=100) for method in GUARDS]
    runs += [
        Run("digits", "simclr", temperature=1.0, epochs=30),
        Run("digits", "simclr", encoder="conv", batchnorm=False, warmup_epochs=30, epochs=40),
        Run("digits", "vicreg", dim=2048, epochs=12),
        Run("digits", "simclr", fault="no_negatives", fault_epoch=70, epochs=100),
        Run("digits", "simsiam", fault="no_stop_gradient", every_n_steps=2),
        Run("digits", "vicreg", fault="unpaired_views", fault_epoch=10),
        Run("digits", "byol", fault="mild_learning_rate", epochs=30),
        Run("digits", "barlow", fault="mild_weight_decay", epochs=30),
    ]
    runs += _transformer_runs() if first_seed >= _FIRST_ROUND_WITH_TRANSFORMERS else []
    return [replace(run, seed=seed) for seed, run in enumerate(runs, first_seed)]


RUNS = [
    *textbook_runs(),
    *_tuning_runs(),
    *(run for seed in (*SEEN_SEEDS, TEST_SEED) for run in _test_runs(seed)),
]
