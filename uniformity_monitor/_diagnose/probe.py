"""Run the model on a few samples, to gather the Evidence that causes are read from."""

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.console import Console
from uniformity_monitor._core.devices import host_copy
from uniformity_monitor._core.position import order
from uniformity_monitor._data.batch import Batch, Reader
from uniformity_monitor._diagnose import depth, experiments, worst_affected
from uniformity_monitor._diagnose.evidence import Evidence
from uniformity_monitor._diagnose.notes import Step
from uniformity_monitor._diagnose.weights import describe_loss, weights_of
from uniformity_monitor._diagnose.worst_affected import PerSampleScores
from uniformity_monitor._embed.embedder import Embedder
from uniformity_monitor._embed.passes import RunningStatistics
from uniformity_monitor._embed.plan import FIRST, Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.isolated import with_statistics
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.start import Profile, SampleScores, Start, Weights
from uniformity_monitor._sets.eval_set import EvalSet, Sets
from uniformity_monitor._torch.containers import map_tensors, to_device
from uniformity_monitor.rules._readings import is_pretrained

SAMPLES = 128
_DIAGNOSING = "Part of a diagnosis"
_T = TypeVar("_T")


def entry_path(start: Start, runner: Runner) -> str | None:
    """Return the path of the first module with weights that the first route calls."""
    entry = start.profiles.get(FIRST, Profile()).entry
    return entry if entry in runner.modules else None


@dataclass(frozen=True)
class Probe:
    """Runs a diagnosis's forward passes, which may communicate. Call each method on every rank."""

    plan: Plan
    runner: Runner
    sets: Sets
    console: Console

    def measure_start(
        self, scores: Mapping[str, PerSampleScores], statistics: RunningStatistics | None
    ) -> Start:
        """Measure what later evidence is compared with. `scores` hold each set's baseline pass."""
        profiles, standings = {}, {}

        def profile(embedder: Embedder, views: list[Any]) -> Profile:
            copies = {key: each.clone() for key, each in (statistics or {}).items()}
            with with_statistics(self.runner.model, copies):
                return depth.profile_of(embedder, views)

        for set_key, own in scores.items():
            with self.console.contained(_DIAGNOSING):
                for name in self.plan.routed:
                    standings[self.plan.keys.of(name, set_key)] = self._scores(own, name)
                views = [batch.views[0] for batch in self._sample(self._baseline_set(set_key))]
                embedder = self.plan.embedder(self.runner, set_key)
                if views and (found := self._attempt(partial(profile, embedder, views))):
                    profiles[set_key] = found
        return Start(self._weights(), profiles, standings)

    def gather(
        self, alert: Alert, record: Record, steps: list[Step]
    ) -> tuple[Evidence, tuple[int, ...]]:
        """Return the evidence for an alert, and the samples that were affected worst."""
        history, baseline = record.history_of(alert.layer), record.baseline.get(alert.layer)
        onset = order(alert.since_epoch, alert.since_step)
        evidence = Evidence(
            training=record.training,
            checks_since_onset=sum(order(r.epoch, r.step) >= onset for r in history),
            is_pretrained=baseline is not None and is_pretrained(baseline),
            batch_size=self.plan.batch_size,
            loss_object=describe_loss(self.runner.runtime.loss, self.runner.model),
            weights=self._weights(),
            first_weights=record.start.weights,
        )
        samples: tuple[int, ...] = ()
        with self.console.contained(_DIAGNOSING):
            evidence, samples = self._with_layer(evidence, alert.layer, record.start)
        with self.console.contained(_DIAGNOSING):
            if self.plan.routed and not self.runner.runtime.is_sharded:
                evidence = self._with_training_inputs(evidence, steps, record.start)
        return evidence, samples

    def train_mode_shapes(
        self, keys: Iterable[str], norms: Sequence[str]
    ) -> dict[str, tuple[float, float]]:
        """Return each key's spread and rank, with the modules named in `norms` in train mode."""
        wanted: dict[str, dict[str, str]] = {}
        for key in keys:
            names, set_key = self.plan.keys.origin(key)
            if len(names) == 1 and names[0] in self.plan.routed:
                wanted.setdefault(set_key, {})[key] = names[0]
        found: dict[str, tuple[float, float]] = {}
        for set_key, layers in wanted.items():
            with self.console.contained(_DIAGNOSING):
                views = [batch.views[0] for batch in self._sample(self._baseline_set(set_key))]
                embedder = self.plan.embedder(self.runner, set_key)
                measure = partial(experiments.train_mode_shapes, embedder, views, norms)
                shapes = (self._attempt(measure) if views else None) or {}
                found |= {key: shapes[name] for key, name in layers.items() if name in shapes}
        return self.runner.peers.from_rank_zero(lambda: found)

    def _with_layer(
        self, evidence: Evidence, key: str, start: Start
    ) -> tuple[Evidence, tuple[int, ...]]:
        """Add each module's spread along the route. Of two towers, take the worse one."""
        names, set_key = self.plan.keys.origin(key)
        if not (names := [name for name in names if name in self.plan.routed]):
            return evidence, ()
        embedder, eval_set = self.plan.embedder(self.runner, set_key), self._baseline_set(set_key)
        first = start.profiles.get(set_key, Profile())
        views = [batch.views[0] for batch in self._sample(eval_set)]
        found = {n: self._attempt(partial(depth.profile_of, embedder, views, n)) for n in names}
        depths = {name: depth.compare_profiles(each, first) for name, each in found.items() if each}
        if not depths:
            return evidence, ()
        name = max(depths, key=lambda each: depth.damage(depths[each][-1]))
        fresh = self._attempt(partial(experiments.with_batch_statistics, embedder, name, views))
        scores = PerSampleScores()
        is_held_out = eval_set and not eval_set.is_training_data
        if eval_set and is_held_out and (error := eval_set.embed(embedder, on_batch=scores).error):
            raise error
        evidence = replace(
            evidence,
            profile=found[name] or Profile(),
            first_profile=first,
            depth=depths[name],
            with_batch_statistics=fresh,
        )
        before = start.standings.get(self.plan.keys.of(name, set_key), {})
        return evidence, worst_affected.worst_samples(self._scores(scores, name), before)

    def _with_training_inputs(
        self, evidence: Evidence, steps: list[Step], start: Start
    ) -> Evidence:
        """Add training's pairs and inputs beside the held-out ones, both run in eval mode."""
        embedder, entry = self.plan.embedder(self.runner), entry_path(start, self.runner)
        name, held_out = next(iter(self.plan.routed)), self._sample(self._baseline_set(FIRST))
        steps = self._steps_of_rank_zero(steps)
        calls = [step.calls for step in steps if step.calls]
        own = None
        if entry is not None:
            own = self._attempt(partial(experiments.calls_on, embedder, name, entry, held_out))
        # If training calls the module once, the other view goes to a teacher or is concatenated.
        has_two_calls = not self.plan.settings.pair and any(len(each) > 1 for each in calls)
        if entry is not None and own and has_two_calls:
            of_calls = partial(experiments.matching_of_calls, embedder, name, entry)
            matchings = [self._attempt(partial(of_calls, each)) for each in (calls, own)]
        else:
            trained = self._attempt(partial(self._as_batches, steps)) or []
            of_batches = partial(experiments.matching_of_batches, embedder, name)
            matchings = [self._attempt(partial(of_batches, each)) for each in (trained, held_out)]
        return replace(
            evidence,
            trained_pairs=matchings[0],
            held_out_pairs=matchings[1],
            trained_inputs=experiments.inputs_of(calls),
            held_out_inputs=experiments.inputs_of(own or []),
        )

    def _as_batches(self, steps: list[Step]) -> list[Batch]:
        """Return the steps' paired batches. `views=` is written for held-out data, and may fail."""
        settings, layout = self.plan.settings, self.sets[FIRST].reader.layout
        reader = replace(Reader.of(settings), labels=False, groups=None, layout=layout)
        try:
            batches = [reader(step.batch) for step in steps if step.batch is not None]
        except Exception:
            return []
        return [batch for batch in batches if len(batch.views) > 1 or settings.pair]

    def _steps_of_rank_zero(self, steps: list[Step]) -> list[Step]:
        def moved(steps: list[Step], move: Callable[[Any], Any]) -> list[Step]:
            return [Step(move(step.batch), list(map(move, step.calls))) for step in steps]

        if (peers := self.runner.peers).size > 1:
            on_host = partial(moved, steps, partial(map_tensors, host_copy))
            steps = pickle.loads(peers.from_rank_zero(lambda: pickle.dumps(on_host())))
        stays = self.plan.traced.stays_on_host
        return moved(steps, partial(to_device, device=self.runner.device, stays=stays))

    def _baseline_set(self, set_key: str) -> EvalSet | None:
        with self.runner.isolated():
            return self.sets[set_key].for_baseline(self.runner.limit.rows)

    def _sample(self, eval_set: EvalSet | None) -> list[Batch]:
        """Return the first few samples of rank 0, in batches that fit in memory."""
        runner, peers = self.runner, self.runner.peers
        most = min(runner.limit.rows or SAMPLES, SAMPLES)

        def read() -> list[Batch]:
            if eval_set is None:
                return [self.plan.sample] if self.plan.sample else []
            found: list[Batch] = []
            with runner.isolated(), closing(eval_set.batches(runner.limit.rows)) as batches:
                for batch in batches:
                    parts = (batch.take(slice(i, i + most)) for i in range(0, batch.rows, most))
                    for part in (each for each in parts if each.rows > 1):
                        found.append(part.on_host() if peers.size > 1 else part)
                        if sum(each.rows for each in found) >= SAMPLES:
                            return found
            return found

        stays = self.plan.traced.stays_on_host
        return [batch.to(runner.device, stays) for batch in peers.from_rank_zero(read)]

    def _scores(self, scores: PerSampleScores, name: str) -> SampleScores:
        return self.runner.peers.combined(
            partial(scores.on_host, name), worst_affected.score_samples
        )

    def _weights(self) -> Weights | None:
        if self.runner.runtime.is_sharded:
            return None
        return self._attempt(partial(weights_of, self.runner.model))

    def _attempt(self, experiment: Callable[[], _T]) -> _T | None:
        """Run an experiment on the isolated model, and return None if it fails on any rank."""

        def run() -> _T:
            with self.runner.isolated():
                return experiment()

        with self.console.contained(_DIAGNOSING):
            return self.runner.peers.run_on_all(run)
        return None
