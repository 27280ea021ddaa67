"""The benchmark's items by name."""

import logging
import warnings

import torch

from benchmarks.speed import memory, metrics, outputs, quality, recovery, training, wiring

ITEMS = {
    "report": metrics.report,
    "collapsed": metrics.collapsed,
    "uniformity": metrics.uniformity,
    "quality": quality.added,
    "parts": quality.parts,
    "searchers": quality.searchers,
    "memory": memory.peaks,
    "peers": metrics.peers,
    "stream": metrics.stream,
    "losses": metrics.loss_steps,
    "epoch": training.epoch,
    "tracing": training.tracing,
    "wiring": wiring.costs,
    "recovery": recovery.cost,
    "weights": training.many_weights,
    "finetune": training.finetune,
    "drawing": outputs.drawing,
    "checks": outputs.many_checks,
    "stored": outputs.stored,
}


def run(name: str, device: torch.device) -> None:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    ITEMS[name](device)
