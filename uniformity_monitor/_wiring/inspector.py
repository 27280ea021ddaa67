"""Run the checks of the wiring on one rank, and keep what they have found."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from uniformity_monitor._core.devices import on_device
from uniformity_monitor._core.param_groups import groups_of
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.isolated import without_autograd
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._locate.loss_probe import or_none
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._wiring import non_finite
from uniformity_monitor._wiring.comparison import Comparison
from uniformity_monitor._wiring.fault import Fault
from uniformity_monitor._wiring.gradients import ClearingWatch
from uniformity_monitor._wiring.loss_graph import LossGraph
from uniformity_monitor._wiring.loss_inspector import LossInspector
from uniformity_monitor._wiring.second_step import SecondStep
from uniformity_monitor._wiring.teachers import BufferWatch, TeacherWatch
from uniformity_monitor._wiring.traced_weights import (
    TracedWeights,
    trace_weights,
    weights_in,
)
from uniformity_monitor._wiring.untrained import looks_trained
from uniformity_monitor._wiring.update_faults import (
    EPOCHS_WITHOUT_A_STEP,
    Progress,
    UpdateEvidence,
    nothing_trains,
    stuck_weights,
    zero_epsilon,
)
from uniformity_monitor._wiring.updates import LAST_STEP, Updates, UpdateWatch
from uniformity_monitor._wiring.weights import largest_gradients, samples_of


class Inspector:
    """It exchanges no data between ranks."""

    def __init__(self, runner: Runner) -> None:
        self.loss = LossInspector(runner)
        self.progress = Progress()
        self.second_step = SecondStep(runner.model)
        self._runner, self._model = runner, runner.model
        self._traced = TracedWeights()
        self._is_pretrained = False
        self._was_trained: bool | None = None
        self._first_samples: dict[int, np.ndarray] = {}
        self._watch: UpdateWatch | None = None
        self._teacher: TeacherWatch | None = None
        self._buffers: BufferWatch | None = None
        self._clearing: dict[int, list[ClearingWatch]] = {}
        self._lasting: dict[str, Fault | None] = {}
        self._current: dict[str, Fault | None] = {}

    @property
    def faults(self) -> dict[str, Fault]:
        """The fault that each check has found, by the check's name."""
        return {name: each for name, each in (self._lasting | self._current).items() if each}

    @property
    def has_begun(self) -> bool:
        """Whether the model has had a backward pass or an optimiser step."""
        return self._watch is not None

    @property
    def updates(self) -> Updates:
        return self._watch.updates if self._watch else Updates()

    @property
    def steps(self) -> int:
        updates = self.updates
        return updates.steps + updates.idle_steps

    def on_trace(self, trace: Trace, *, is_pretrained: bool) -> None:
        """Read the first step, after its backward pass and before any weight has moved."""
        with self._leaving_no_trace():
            comparison = Comparison(LossGraph(self._runner, trace))
            watch = self._watch = UpdateWatch(self._model)
            self._is_pretrained = is_pretrained
            if comparison.has_untraced_targets and not self._runner.runtime.is_sharded:
                # The next step is traced from the teacher's call on, when the student has moved.
                weights = weights_in(comparison)
                self._first_samples = dict(zip(weights, samples_of(weights.values()), strict=True))
                self._was_trained = looks_trained(self._model.named_parameters())
                self.second_step.request()
            self._read(comparison, watch)
            sizes = [s for s in largest_gradients(list(watch.weights.values())) if s is not None]
            is_finite = all(map(math.isfinite, sizes))
            largest = max(sizes, default=None) if is_finite else None
            losses = (trace.kept.get(each) for each in comparison.graph.losses)
            is_zero = largest == 0 and all(each is not None and not each.any() for each in losses)
            self.progress = replace(self.progress, first_gradient=largest, is_loss_zero=is_zero)
            # A loss can be NaN and do no harm, as a cross-entropy is if it ignores every label.
            if not is_finite:
                self._lasting["nan"] = or_none(partial(non_finite.in_the_step, comparison.graph))

    def _read(self, comparison: Comparison, watch: UpdateWatch) -> None:
        weights = weights_in(comparison)
        traced = self._traced = trace_weights(comparison, weights, self._first_samples)
        watch.add({k: w for k, w in weights.items() if w.requires_grad or k in traced.copies})
        if traced.copies and self._was_trained is None:
            self._was_trained = looks_trained(self._model.named_parameters())
        # A frozen copy of a trained model is the usual teacher of a distillation.
        follows = {} if self._was_trained else traced.copies
        if follows and not comparison.has_another_task:
            self._teacher = TeacherWatch(self._model, follows, watch.weights)
        students = (key for each in comparison.meetings for key in each.student.weights)
        followers = {*follows, *(key for key in students if key in traced.trained)}
        self.loss.read_first(comparison, followers, is_pretrained=self._is_pretrained)
        self._buffers = BufferWatch(self._model, self.loss.reading.needed_buffers)

    def are_all_optimised(self, optimisers: Sequence[Any]) -> bool:
        """Return whether the optimisers hold every matrix that the traced step trains."""
        held = {id(each) for group in groups_of(optimisers) for each in group["params"]}
        return bool(self._traced.trained) and held.issuperset(self._traced.trained)

    def on_later_trace(self, trace: Trace) -> None:
        with self._leaving_no_trace():
            self.loss.read_again(trace)

    def on_step(self, optimiser: Any, known: Sequence[Any]) -> bool:
        """Follow an optimiser's step, and return whether the faults may have changed.

        `known` are the optimisers that a framework or the user has named.
        """
        is_cuda = self._runner.device.type == "cuda"
        if is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        own = (id(each) for group in groups_of([optimiser]) for each in group["params"])
        if (
            self._watch is None
            and not known
            and set(map(id, self._model.parameters())).isdisjoint(own)
        ):
            return False
        self._watch = self._watch or UpdateWatch(self._model)
        if trace := self.second_step.on_step():
            with self._leaving_no_trace():
                self._read(Comparison(LossGraph(self._runner, trace)), self._watch)
        was_read = self._watch.on_step(optimiser, is_idle=self.progress.first_gradient == 0)
        has_news = self._follow_gradients(optimiser, self._watch.weights, may_begin=was_read)
        if was_read:
            self._lasting["epsilon"] = self._lasting.get("epsilon") or zero_epsilon(
                optimiser, self._watch.weights
            )
            self._judge(self._watch, known)
        return was_read or has_news

    def review(self, known: Sequence[Any], **progress: Any) -> None:
        """Read the weights that have not moved yet, at a check or at the end of the run."""
        self.progress = replace(self.progress, **progress)
        if self._watch:
            # Without any step, the weights are read only once that could be a fault.
            if self.steps or self.progress.epochs > EPOCHS_WITHOUT_A_STEP:
                self._watch.read_weights()
            self._judge(self._watch, known)

    def remove_hooks(self) -> None:
        self.second_step.give_up()
        self.loss.remove_hooks()
        for watches in self._clearing.values():
            while watches:
                watches.pop().remove()

    def _follow_gradients(
        self, optimiser: Any, weights: Mapping[int, Any], *, may_begin: bool
    ) -> bool:
        """Watch an optimiser's first and last weight, and return whether that has found a fault."""
        if id(optimiser) not in self._clearing and may_begin:
            held = (each for group in groups_of([optimiser]) for each in group["params"])
            own = [w for w in held if id(w) in weights and w.requires_grad and w.grad is not None]
            self._clearing[id(optimiser)] = list(map(ClearingWatch, {*own[:1], *own[-1:]}))
            return False
        watches = self._clearing.get(id(optimiser), [])
        ended = [each for each in watches if not each.on_step()]
        watches[:] = [each for each in watches if each not in ended]
        if fault := next((each.fault for each in ended if each.fault), None):
            self._lasting["clearing"] = fault
        return fault is not None

    def _judge(self, watch: UpdateWatch, known: Sequence[Any]) -> None:
        watch.note_optimisers(known)
        updates, is_contrastive = watch.updates, self.loss.reading.is_contrastive
        evidence = UpdateEvidence(self._model, updates, self._traced, self.progress, is_contrastive)
        found = {"training": nothing_trains(evidence)}
        found["weights"], stuck = stuck_weights(evidence)
        if self._teacher:
            found["teacher"], still = self._teacher.fault(updates, is_late=evidence.is_late)
            stuck += still
        if self._buffers and evidence.is_late:
            found["buffers"] = self._buffers.fault(updates.steps)
        if self.steps or updates.has_moved or self.progress.epochs:
            found |= self.loss.faults(updates.optimised)
        # A fault keeps the words that it was found with.
        self._current = {
            name: (own and self._current.get(name)) or own for name, own in found.items()
        }
        if updates.steps >= LAST_STEP and updates.has_moved:
            watch.keep_only(stuck)
            self._teacher = self._teacher if found.get("teacher") else None

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        device = self._runner.device
        with without_autograd(), on_device(device), preserved_rng(device):
            yield
