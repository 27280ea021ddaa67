"""The runs of each split. The rules are chosen on "tuning", and only measured on "test"."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from random import Random
from typing import Any, TypeVar

from benchmarks.detection.run import GUARDS, Run
from benchmarks.detection.variations import common_faults, own_faults, sound_settings

_Item = TypeVar("_Item")

_DIMS = {"VAE": 16, "recommender": 32}
_FINETUNE_RATES = {"minilm": 5e-5, "e5": 5e-5, "distilbert": 5e-5, "resnet": 3e-4, "dinov2": 1e-5}
# A ResNet first loses score while its BatchNorm moves to the new images, and needs time to gain.
_LONGER = {"steps": 180, "check_every": 12, "rate": 1e-3, "schedule": "cosine"}


def _from_scratch(methods: str, count: int, seed: int, *, high_rank: bool = False) -> list[Run]:
    """Return `count` sound runs of each method, each followed by a copy that has a fault.

    The methods are of one kind, and share out its sound settings among them.
    """
    random, runs = Random(f"{methods} {seed}"), []
    plain = [_plain(method, seed, high_rank=high_rank) for method in methods.split()]
    settings = _dealt(sound_settings(plain[0]), random)
    faults = _dealt(common_faults(plain[0]), random)
    for base in plain:
        own = iter(own_faults(base))
        for index, changes in enumerate([{}, *islice(settings, count - 1)]):
            has_labels = base.kind != "recommender" and index % 2 != seed % 2
            sound = replace(base, **changes, labels=has_labels, seed=100 * seed + index)
            fault, start = next(own, None) or next(faults)
            runs += [sound, replace(sound, fault=fault, fault_step=round(start * sound.steps))]
    return runs


def _plain(method: str, seed: int, *, high_rank: bool) -> Run:
    if high_rank:
        return Run(method, high_rank=True, dim=256, steps=225, seed=seed)
    return Run(method, dim=_DIMS.get(Run(method).kind, 64), seed=seed)


def _dealt(items: Sequence[_Item], random: Random) -> Iterator[_Item]:
    return cycle(random.sample(items, len(items)))


def _finetune(method: str, encoder: str, *faults: tuple[str, int], **settings: Any) -> list[Run]:
    """Return a sound fine-tune, and a copy for each fault and the step after which it begins."""
    rate = _FINETUNE_RATES[encoder]
    sound = replace(Run(method, encoder, steps=60, check_every=4, rate=rate), **settings)
    return [sound, *(replace(sound, fault=fault, fault_step=step) for fault, step in faults)]


_TUNING = [
    *_from_scratch("simclr byol simsiam vicreg barlow", 9, seed=0),
    *_from_scratch("classifier", 16, seed=0),
    *_from_scratch("regression", 10, seed=0),
    *_from_scratch("triplet", 10, seed=0),
    *_from_scratch("vae", 7, seed=0),
    *_from_scratch("bpr", 8, seed=0),
    *_from_scratch("simclr vicreg barlow", 2, seed=0, high_rank=True),
    *_finetune("contrastive", "minilm", ("no_negatives", 0), ("high_rate", 24), temperature=0.05),
    *_finetune("classifier", "minilm", ("high_rate", 0), classes=3, labels=True, warmup_steps=16),
    *_finetune("triplet", "minilm", ("mispaired", 16), narrow=True),
    *_finetune("contrastive", "resnet", ("no_negatives", 0), ("high_rate", 0)),
    *_finetune("classifier", "resnet", ("high_rate", 24), classes=10, labels=True),
    *_finetune("classifier", "resnet", classes=2, warmup_steps=16),
    *_finetune("classifier", "resnet", classes=10, **_LONGER),
    *_finetune("classifier", "resnet", classes=3, labels=True, **_LONGER),
]

_TEST = [
    *_from_scratch(" ".join(GUARDS), 8, seed=1),
    *_from_scratch("classifier", 14, seed=1),
    *_from_scratch("multilabel", 8, seed=1),
    *_from_scratch("regression", 10, seed=1),
    *_from_scratch("triplet batch_hard supcon margin_softmax", 7, seed=1),
    *_from_scratch("vae conv_vae", 7, seed=1),
    *_from_scratch("bpr in_batch_softmax", 8, seed=1),
    *_from_scratch("simclr vicreg align_uniform", 4, seed=1, high_rank=True),
    *_finetune("contrastive", "e5", ("no_negatives", 16), ("high_rate", 0), temperature=0.05),
    *_finetune("classifier", "e5", ("high_rate", 24), classes=8, labels=True),
    *_finetune("classifier", "e5", classes=2, warmup_steps=16),
    *_finetune("batch_hard", "e5", ("high_decay", 24), narrow=True),
    *_finetune("contrastive", "distilbert", ("no_negatives", 0), temperature=0.05),
    *_finetune("classifier", "distilbert", ("raised_rate", 0), ("mispaired", 0), classes=3),
    *_finetune("classifier", "distilbert", classes=2, labels=True, warmup_steps=16),
    *_finetune("contrastive", "dinov2", ("no_negatives", 0), ("high_rate", 24)),
    *_finetune("classifier", "dinov2", ("high_rate", 0), classes=10, labels=True),
    *_finetune("classifier", "dinov2", classes=3, warmup_steps=16),
    *_finetune("contrastive", "dinov2", ("mispaired", 16), classes=10, labels=True),
]

SPLITS = {"tuning": _TUNING, "test": _TEST}
