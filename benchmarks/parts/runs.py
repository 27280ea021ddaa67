"""The healthy runs. Half are watched with labels, and the others without."""

from dataclasses import dataclass, replace
from itertools import product

from benchmarks.finetune import runs as finetunes
from benchmarks.scratch import runs as scratch
from benchmarks.wide import runs as wide

FRESH_SEED = 9100
"""After a change to the rule, raise it and train a fresh round."""


@dataclass(frozen=True)
class Classifier:
    """From scratch on Fashion-MNIST, watched at its last tokens or maps and before its head."""

    encoder: str
    garments: tuple[int, ...]
    rare: bool = False
    """Whether the first garment has a tenth as many images as each other."""
    seed: int = 0

    @property
    def name(self) -> str:
        return f"{self.encoder} {self.garments} rare={self.rare} seed={self.seed}"


Recipe = scratch.Run | wide.Run | finetunes.Run | Classifier

KINDS = {
    scratch.Run: "Self-supervised, from scratch",
    wide.Run: "High ranks",
    finetunes.Run: "Fine-tunes",
    Classifier: "Classifiers, from scratch",
}


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    has_labels: bool

    @property
    def name(self) -> str:
        return self.recipe.name + " unlabelled" * (not self.has_labels)

    @property
    def kind(self) -> str:
        return KINDS[type(self.recipe)]


def _from_scratch() -> list[Recipe]:
    healthy = [r for r in scratch.RUNS if r.label == "healthy" and r.seed >= scratch.TEST_SEED]
    short = [run for run in healthy if run.epochs <= 40 and run.dataset == "digits"][::2]
    return [*short, *(scratch.Run("fashion", method) for method in scratch.GUARDS)]


def _classifiers() -> list[Recipe]:
    tasks = [(0, 6), (1, 8), (1, 5, 8), (0, 2, 6), (0, 1, 5, 7, 8), tuple(range(10))]
    runs = [Classifier(*each) for each in product(("conv", "vit"), tasks)]
    return [*runs, *(replace(run, rare=True) for run in runs[1::3])]


def _finetunes() -> list[Recipe]:
    """Those that were good in their own benchmark. They have one seed, and are not new."""
    return [
        finetunes.Run("minilm", "classify", 1e-4, classes=2),
        finetunes.Run("minilm", "classify", 1e-4, classes=3, warmup_steps=24),
        finetunes.Run("resnet", "classify", 3e-4, classes=2),
        finetunes.Run("minilm", "classify", 5e-5, classes=8),
        finetunes.Run("minilm", "contrastive", 2e-5),
    ]


def _all() -> list[Run]:
    high = [r for r in wide.RUNS if r.onset is None and r.start in ("pixels", "words")][::5]
    seeded = [*_classifiers(), *_from_scratch(), *high]
    fresh = [replace(recipe, seed=seed) for seed, recipe in enumerate(seeded, FRESH_SEED)]
    return [Run(each, bool(index % 2)) for index, each in enumerate([*fresh, *_finetunes()])]


RUNS = _all()
