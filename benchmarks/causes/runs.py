"""The runs. Each has one fault, whose cause and place were fixed before it was trained."""

from dataclasses import dataclass

CAUSES = {
    "rate": "learning_rate",
    "decay": "weight_decay",
    "no_guard": "loss",
    "mispaired": "pairs",
    "blank": "inputs",
    "corrupt": "inputs",
    "stale": "batch_norm",
    "dead": "dead_units",
    "overflow": "overflow",
}

_EVERY = ("rate", "decay", "no_guard", "mispaired", "blank", "corrupt", "dead")
_OF_TEXTS = ("rate", "decay", "no_guard", "mispaired", "blank", "dead")
_FROM_THE_START = ("rate", "decay", "no_guard", "mispaired", "overflow")

TEXT_MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
}
IMAGE_MODELS = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}

MODELS = {
    "tune": {
        "mlp_bn simclr digits": (*_EVERY, "stale", "overflow"),
        "conv simclr fashion": _EVERY,
        "mlp_bn vicreg fashion": (*_EVERY, "stale"),
        "minilm": _OF_TEXTS,
        "resnet18 simclr fashion": (*_EVERY, "stale"),
    },
    "test": {
        "mlp simclr fashion": (*_EVERY, "overflow"),
        "conv_bn barlow digits": (*_EVERY, "stale"),
        "vit align_uniform fashion": _EVERY,
        "mlp_bn simsiam digits": (*_EVERY, "stale"),
        "e5": _OF_TEXTS,
        "resnet50 simclr fashion": (*_EVERY, "stale"),
    },
}


@dataclass(frozen=True)
class Run:
    model: str
    fault: str
    is_late: bool

    def __str__(self) -> str:
        return f"{self.model}, {self.fault} {'later' if self.is_late else 'from the start'}"


def runs_of(half: str) -> list[Run]:
    return [
        Run(model, fault, is_late)
        for model, faults in MODELS[half].items()
        for fault in faults
        for is_late in (True, False)
        if (fault != "overflow" if is_late else fault in _FROM_THE_START)
    ]


@dataclass(frozen=True)
class Outcome:
    run: Run
    has_an_episode: bool
    cause: str | None
    module: str | None
    places: tuple[str, ...]
    """The modules that count as right: the one with the fault, and its norm or activation."""
    text: str
