"""The runs. A label follows from how a run is built, never from how it went."""

from dataclasses import dataclass

from benchmarks.detection.store import run_name

TUNING_STARTS = ("pixels", "minilm")
LOWEST_RANK = 60
"""Every run has a centred effective rank above this before anything in it changes."""

FAULTS = ("no_decorrelation", "no_repulsion", "hot", "decay")
"""The term that keeps directions apart is lost; so is all that keeps samples apart; the
temperature goes to 1; or weight decay outweighs the loss. Any other change is one that people
make to a healthy run, after which its rank settles lower."""


@dataclass(frozen=True)
class Run:
    """One run. `change` sets in at `change_epoch`, and takes `ramp` epochs to be whole."""

    start: str
    """Wide features for a network from scratch, or a pretrained text encoder."""
    method: str
    change: str = ""
    change_epoch: int = 0
    ramp: int = 0
    cooling: int = 1
    """What the learning rate is divided by from `change_epoch` on, which makes a fall slow."""
    batchnorm: bool = True
    dim: int = 256
    epochs: int = 30
    warmup_epochs: int = 0
    seed: int = 0

    @property
    def name(self) -> str:
        return run_name(self)

    @property
    def split(self) -> str:
        return "tune" if self.start in TUNING_STARTS else "test"

    @property
    def onset(self) -> int | None:
        """The first check after its fault, or None for a healthy run."""
        return self.change_epoch if self.change in FAULTS else None

    def strength(self, epochs_done: float) -> float:
        """How far the change has set in, from 0 to 1."""
        if not self.change or epochs_done <= self.change_epoch:
            return 0.0
        return min((epochs_done - self.change_epoch) / self.ramp, 1.0) if self.ramp else 1.0


def _from_scratch(start: str, seed: int) -> list[Run]:
    recipes = [
        ("vicreg", {}),
        ("vicreg", {"change": "harder_views", "change_epoch": 16, "ramp": 12, "epochs": 40}),
        ("simclr", {}),
        ("barlow", {"batchnorm": False, "dim": 128}),
        ("simclr", {"warmup_epochs": 20, "epochs": 40}),
        ("simclr", {"change": "warmer", "change_epoch": 12, "ramp": 8}),
        ("vicreg", {"change": "less_decorrelation", "change_epoch": 12}),
        ("barlow", {"change": "harder_views", "change_epoch": 12, "ramp": 4}),
        ("vicreg", {"change": "no_decorrelation", "change_epoch": 12}),
        ("barlow", {"change": "no_decorrelation", "change_epoch": 12, "cooling": 30, "epochs": 50}),
        ("vicreg", {"change": "no_decorrelation", "change_epoch": 12, "cooling": 30, "epochs": 50}),
        ("barlow", {"change": "no_decorrelation", "change_epoch": 12, "batchnorm": False}),
        ("simclr", {"change": "no_repulsion", "change_epoch": 12}),
        ("simclr", {"change": "no_repulsion", "change_epoch": 12, "cooling": 10, "epochs": 50}),
        ("vicreg", {"change": "no_decorrelation", "change_epoch": 12, "ramp": 20, "epochs": 50}),
        ("simclr", {"change": "decay", "change_epoch": 12, "ramp": 20, "epochs": 40}),
    ]
    return [Run(start, m, seed=seed + i, **settings) for i, (m, settings) in enumerate(recipes)]


def _continued(encoder: str, seed: int) -> list[Run]:
    recipes = [
        ("simclr", {}),
        ("vicreg", {"warmup_epochs": 3}),
        ("simclr", {"change": "warmer", "change_epoch": 3, "ramp": 3}),
        ("vicreg", {"change": "no_decorrelation", "change_epoch": 2, "cooling": 5}),
        ("barlow", {"change": "no_decorrelation"}),
        ("simclr", {"change": "hot", "change_epoch": 1, "ramp": 3}),
    ]
    return [
        Run(encoder, method, epochs=10, seed=seed + i, **settings)
        for i, (method, settings) in enumerate(recipes)
    ]


RUNS = [
    *_from_scratch("pixels", 100),
    *_from_scratch("words", 200),
    *_continued("minilm", 300),
    *_continued("e5", 400),
]
