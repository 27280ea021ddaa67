"""The benchmark's items by name."""

import logging
import warnings

import torch

from benchmarks.speed import metrics, training

ITEMS = {
    "report": metrics.report,
    "collapsed": metrics.collapsed,
    "uniformity": metrics.uniformity,
    "peers": metrics.peers,
    "stream": metrics.stream,
    "losses": metrics.loss_steps,
    "epoch": training.epoch,
    "checks": training.many_checks,
}


def run(name: str, device: torch.device) -> None:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    ITEMS[name](device)
