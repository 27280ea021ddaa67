"""The outcome of a seeded run, to compare bit for bit with and without the monitor."""

import random

import numpy as np
import torch


def seed_all():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def outcome_of(model):
    tensors = {key: value.to_dense().tolist() for key, value in model.state_dict().items()}
    return tensors, random.random(), np.random.rand(), torch.rand(1).item()


def reports_of(monitor):
    return next(iter(monitor.history.values()))
