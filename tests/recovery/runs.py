"""Runs that break, and a witness of their whole training state before each step."""

import copy

import lightning.pytorch as L
import torch

from tests.diagnose.faults import Faulty, fit
from uniformity_monitor._torch.sharding import local_shard

LAST_HEALTHY = 48
"""The step that ends the epoch before a `Faulty` model's fault."""


class WithATeacher(Faulty):
    """Keeps a teacher, a queue in a buffer and a centre in a plain attribute."""

    def __init__(self, fault=""):
        super().__init__(fault)
        self.teacher = copy.deepcopy(self.backbone).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(128, 64))
        self.centre = torch.zeros(64)

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        """Lightning runs this after the callbacks' hooks."""
        for slow, fast in zip(self.teacher.parameters(), self.backbone.parameters(), strict=True):
            slow.lerp_(fast, 0.1)
        keys = self.teacher(batch[0]).float()
        self.queue = torch.cat([keys, self.queue[: -len(keys)]])
        self.centre = 0.9 * self.centre + 0.1 * keys.mean(0)


def copied(state):
    if isinstance(state, dict):
        return {key: copied(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [copied(value) for value in state]
    return local_shard(state).clone() if isinstance(state, torch.Tensor) else state


def state_of(model, *optimisers):
    return {
        "weights": copied([*model.parameters(), *model.buffers()]),
        "optimisers": copied([list(each.state.values()) for each in optimisers]),
    }


class Witness(L.Callback):
    """List it after the monitor."""

    def __init__(self, more=lambda trainer: {}):
        self.states, self.more = {}, more

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        state = state_of(module, *trainer.optimizers) | copied(self.more(trainer))
        self.states.setdefault(trainer.global_step, state)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_put_back(states, recovery):
    assert_same(states[recovery.step], states[recovery.to_step])
    with_a_fault = states[recovery.step - 1]["weights"], states[recovery.to_step]["weights"]
    assert not all(map(torch.equal, *with_a_fault))


def recovered(model, *callbacks, trainer=None, **settings):
    """Fit with `recover=True`. The `callbacks` come after the monitor."""

    def configure_callbacks():
        return list(callbacks)

    model.configure_callbacks = configure_callbacks
    return fit(model, trainer=trainer, **{"recover": True, "stop_on_collapse": False} | settings)


def quality(monitor):
    return monitor.history["projector"][-1].metrics["view_retrieval"]
