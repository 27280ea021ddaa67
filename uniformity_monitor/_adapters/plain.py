"""The adapter for a plain PyTorch loop, which tells the monitor only when to check."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from uniformity_monitor._adapters.base import Adapter, refuse_recovery
from uniformity_monitor._adapters.held_out import held_out_sets
from uniformity_monitor._adapters.plain_recovery import LoopState
from uniformity_monitor._adapters.step_counter import StepCounter
from uniformity_monitor._adapters.transformers.texts import for_a_sentence_model
from uniformity_monitor._checkpoints.files import move_to_new_name
from uniformity_monitor._checkpoints.reading import read_checkpoint, require_plain_weights
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._core.position import Position
from uniformity_monitor._diagnose.warm_up import WarmUpLog
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.state import to_state
from uniformity_monitor._session.first_step import Phase
from uniformity_monitor._session.session import Session
from uniformity_monitor._sets.eval_set import NextCheck
from uniformity_monitor._settings import Settings
from uniformity_monitor._sinks.registry import Sinks, from_arguments
from uniformity_monitor._torch._compat import (
    is_compiled,
    is_ordinary,
    unwrapped,
    version_of,
    wrappers,
)
from uniformity_monitor._torch.containers import to_device
from uniformity_monitor._torch.optimiser_steps import StepListener
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor._torch.sharding import (
    is_a,
    is_tensor_parallel,
    root_if_sharded,
    why_no_rollback,
)
from uniformity_monitor._wiring.fingerprints import FINGERPRINTING, for_a_checkpoint
from uniformity_monitor.report import Report


class PlainAdapter(Adapter):
    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        dashboards: Mapping[str, Any],
        log: str | None,
        checkpoint: str | None,
        also_restore: Sequence[Any] = (),
    ) -> None:
        """Take the baseline. `dashboards` holds the user's dashboard arguments, by name."""
        self._model, runtime = unwrapped(model), runtime_of(model, self._stays_on_host)
        # DeepSpeed steps an inner optimiser, which holds copies of the weights.
        engines = [each for each in wrappers(model) if is_a(each, "DeepSpeedEngine")]
        self._loop = LoopState(self._model, [*also_restore, *(e.optimizer for e in engines)])
        runtime = replace(runtime, other_state=self._loop.others, spared_state=self._loop.spared)
        for engine in engines if settings.recover else ():
            refuse_recovery(why_no_rollback(engine.config))
        if checkpoint and runtime.is_sharded:
            raise SetupError("keep_healthy_checkpoint= cannot save a sharded model. Remove it.")
        self._path = os.path.abspath(os.path.expanduser(checkpoint or "healthy.pt"))
        with ExitStack() as resources:
            sinks = from_arguments(dashboards, resources) if runtime.peers.rank == 0 else {}
            session = Session(
                self._model,
                for_a_sentence_model(settings, self._model),
                runtime,
                Record(),
                store=WeightsStore(self._model, runtime.peers, self._path),
                sinks=Sinks(sinks, log),
                keeps_healthy=bool(checkpoint or (settings.recover and not runtime.is_sharded)),
            )
            super().__init__(session)
            session.use_sets(held_out_sets)
            with session.guard():
                session.on_train_start(Position(0, 0), plan_now=True)
            self._resources = resources.pop_all()
        self._first_checksum = _weight_checksum(self._model)
        self._writes = _count_writes(self._model)
        self._last_checksum: float | None = None
        self._steps = StepCounter(self._on_optimiser_step)
        self._warm_up = WarmUpLog(self._model, self._console)
        self._before_steps = (
            StepListener(self._before_step, before=True) if settings.recover else None
        )
        self._steps_taken: Counter[int] = Counter()
        self._known_optimisers = 0
        """How many optimisers the snapshot has been told of since the last check."""
        self._attach_hooks()

    def check(self, at: Position, loss: Any, optimisers: Sequence[Any]) -> dict[str, Report]:
        session = self.session
        moved = session.phase is Phase.TRACING and not self._is_untrained()
        loss = torch.tensor(float(loss), device="cpu") if isinstance(loss, Real) else loss
        session.on_batch_end(at.log_step, loss, weights_moved=moved)
        session.note_blow_up(self._warm_up.failed_rate())
        if self._before_steps:
            self._loop.name_optimisers(optimisers)
            optimisers, self._known_optimisers = self._loop.optimisers or optimisers, 0
        reports = session.check(at, optimisers, self._has_stalled).reports
        if reports:
            session.save_if_healthy(at.step)
            if restored := session.respond(at).restored:
                reports = restored.reports or reports
                self._warm_up.forget()
                session.save_if_healthy(at.step)
        self._attach_hooks()
        if self._steps.on_check() < 2 and self._has_moved():
            # No later hook would come in time: every step is checked, or none is counted.
            self._on_optimiser_step(1)
        return reports

    def remove_hooks(self) -> None:
        self._steps.stop()
        self._warm_up.stop()
        if self._before_steps:
            self._before_steps.stop()
        self.session.stop_following()

    def record_to_save(self) -> Record:
        with self._console.contained(FINGERPRINTING):
            return for_a_checkpoint(self.session.record, self._model)
        return self.session.record

    def load(self, record: Record) -> None:
        super().load(record)
        self._first_checksum, self._known_optimisers = _weight_checksum(self._model), 0

    def require_no_earlier_run(self, model: nn.Module) -> None:
        """Raise if a restarted script would restore its own untrained weights by mistake."""
        record, is_checked = self.session.record, self.session.last_check is not None
        is_fresh = unwrapped(model) is self._model and not (record.resumes or is_checked)
        if is_fresh and record.saved and record.saved.path != self._path and self._is_untrained():
            raise ValueError(
                f"{self._path} is of an earlier run. To go on from it, first call "
                f"monitor.load_state_dict(torch.load({self._path!r})['monitor'])."
            )

    def close(self, *, is_interrupted: bool = False) -> None:
        session = self.session
        with self._resources, self._console.contained("Closing the monitor"):
            self._steps.close()
            self._warm_up.close()
            if self._before_steps:
                self._before_steps.close()
            session.remove_hooks()
            at = session.last_check.at if session.last_check else Position(None, None)
            with session.guard():
                # Some ranks may never get here.
                session.on_train_end(at, is_interrupted=is_interrupted, alone=True)
            super().close()

    def _attach_hooks(self) -> None:
        at, optimisers = Position(None, None), self._loop.optimisers
        self.session.on_batch_start(at, None, optimisers, reports_backward=False)

    def _before_step(self, optimiser: Any) -> None:
        with self.session.guard():
            if not self._loop.is_ours(optimiser):
                return
            optimisers, step = self._loop.optimisers, self._steps_taken[id(optimiser)]
            if is_first := len(optimisers) > self._known_optimisers:
                self._loop.look_around()
            self._steps_taken[id(optimiser)] += 1
            self._loop.on_step(step)
            self._known_optimisers = len(optimisers)
            self.session.on_optimiser_step(Position(None, step), optimisers, is_first=is_first)

    def _on_optimiser_step(self, steps_left: float) -> None:
        with self.session.guard():
            self.session.trace_if_due(None, NextCheck(steps_left), reports_backward=False)

    def _has_moved(self) -> bool:
        """Return whether any weight has been written to since the last call."""
        before, self._writes = self._writes, _count_writes(self._model)
        return before != self._writes

    def _stays_on_host(self, tensor: Tensor) -> bool:
        return self.session.plan.traced.stays_on_host(tensor)

    def _is_untrained(self) -> bool:
        return _weight_checksum(self._model) == self._first_checksum

    def _has_stalled(self) -> bool:
        """Return whether no weight has moved since the last call.

        A GradScaler silently skips each step whose loss is not finite.
        """
        before, self._last_checksum = self._last_checksum, _weight_checksum(self._model)
        record, plan = self.session.record, self.session.plan
        knows_no_loss = record.training.loss is None and record.training.broke_at is None
        has_trained = bool(plan.traced.located)
        return knows_no_loss and has_trained and before == self._last_checksum


def load_weights(model: nn.Module, path: str) -> None:
    weights = read_checkpoint(path)["state_dict"]
    require_plain_weights(weights, path)
    model.load_state_dict(weights)


@dataclass(frozen=True)
class WeightsStore:
    """Saves the model's `state_dict` and the monitor's. The user's loop saves everything else."""

    model: nn.Module
    peers: Peers
    default_path: str
    optimisers: tuple[Any, ...] = ()

    move_to_new_name = staticmethod(move_to_new_name)
    load_weights = staticmethod(load_weights)

    def write(self, draft: str, record: Record) -> None:
        def save() -> None:
            Path(draft).parent.mkdir(parents=True, exist_ok=True)
            state = to_state(for_a_checkpoint(record, self.model))
            torch.save({"state_dict": self.model.state_dict(), "monitor": state}, draft)

        self.peers.from_rank_zero(save)

    @staticmethod
    def read_states(path: str) -> list[Mapping[str, Any]]:
        return [read_checkpoint(path)["monitor"]]

    @staticmethod
    def resume_command(path: str | None, learning_rate: float | None) -> str:
        if path is None:
            return "RepresentationMonitor(..., keep_healthy_checkpoint=True)"
        lines = [
            f"monitor.load_state_dict(torch.load({path!r})['monitor'])",
            "monitor.restore(model)",
            # The optimiser's momentum is that of the collapsed run, and may be NaN.
            "optimizer.state.clear()",
        ]
        if learning_rate:
            lines.append(
                f"for g in optimizer.param_groups: g['lr'] = min(g['lr'], {learning_rate:g})"
            )
        return "\n".join(lines)


def _count_writes(model: nn.Module) -> int:
    return sum(version_of(p) for p in model.parameters() if p.requires_grad and not is_lazy(p))


def _weight_checksum(model: nn.Module) -> float:
    """Return a number that changes when the model is trained."""
    trainable = [p for p in model.parameters() if p.requires_grad and not is_lazy(p)]
    return sum(float(p.detach().sum()) for p in trainable[-2:] if is_ordinary(p))


def runtime_of(model: nn.Module, stays_on_host: Callable[[Tensor], bool] | None = None) -> Runtime:
    """Return the Runtime of a model that is already on its device, with no framework around it."""
    device = next((p.device for p in model.parameters()), torch.device("cpu"))
    peers = Peers.of_this_process(device)
    if is_tensor_parallel(model):
        # There is no way to tell which ranks share their samples, so assume that all do.
        peers = replace(peers, groups=(0,) * peers.size)
    return Runtime(
        device=device,
        peers=peers,
        transfer=lambda batch: to_device(batch, device, stays_on_host),
        sharded_root=root_if_sharded(model),
        progress_bar=peers.rank == 0,
        is_traceable=not any(map(is_compiled, wrappers(model))),
    )
