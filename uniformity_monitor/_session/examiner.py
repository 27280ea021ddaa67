"""Gathers the evidence for a diagnosis. Until an episode opens, it only takes notes."""

import math
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from uniformity_monitor._core.console import Faults
from uniformity_monitor._core.devices import host_copy
from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.metric_table import LOST_STEPS
from uniformity_monitor._core.moments import order
from uniformity_monitor._data.batch import Batch
from uniformity_monitor._data.sources import Source
from uniformity_monitor._diagnose import causes, depth, experiments, victims
from uniformity_monitor._diagnose.evidence import Evidence
from uniformity_monitor._diagnose.journal import Journal
from uniformity_monitor._diagnose.start import Start
from uniformity_monitor._diagnose.training import with_batches, with_settings
from uniformity_monitor._diagnose.weights import Weights, loss_in_words, weights_of
from uniformity_monitor._diagnose.witness import MOST_STEPS, Step, Witness
from uniformity_monitor._embed.passes import run_pass
from uniformity_monitor._isolation.isolated import with_statistics
from uniformity_monitor._locate.tape import Tape
from uniformity_monitor._session.collector import Outlook
from uniformity_monitor._session.held_out import FIRST
from uniformity_monitor._session.keys import Keys
from uniformity_monitor._session.record import Record
from uniformity_monitor._torch._compat import is_compiled
from uniformity_monitor._torch.containers import map_tensors, to_device
from uniformity_monitor.report import Alert
from uniformity_monitor.rules._standing import fall_in_words
from uniformity_monitor.rules._start import is_pretrained

_SAMPLES = 128
_NOTING, _DIAGNOSING = "Taking notes for a diagnosis", "Part of a diagnosis"

_T = TypeVar("_T")


class Examiner:
    """Every rank makes the same calls in the same order. A fault costs only its own evidence."""

    def __init__(self, keys: Keys, record: Record, faults: Faults) -> None:
        self.loss_object: Any = None
        """The front end's, if it has one."""
        self._keys, self._record, self._faults = keys, record, faults
        self._collector, self._embedder = keys.collector, keys.collector.embedder
        self._peers, self._device = self._embedder.runtime.peers, self._embedder.runtime.device
        self._is_sharded = self._embedder.runtime.sharded_root is not None
        self._journal, self._witness = Journal(), Witness()
        self._heard: list[Step] = []
        self._calls_in_a_step: Counter[str] = Counter()

    # The start

    def learn(self, tape: Tape) -> None:
        own = (call.path for call in tape.calls if call.site[1] == "forward")
        self._calls_in_a_step = Counter(own)

    def take_start(
        self, rolls: Mapping[str, victims.Roll], statistics: Mapping[str, Tensor] | None
    ) -> None:
        """A collective. `rolls` have heard each set's baseline."""
        embedder, profiles, standings = self._embedder, {}, {}

        def profile(views: list[Any]) -> depth.Profile:
            copies = {key: each.clone() for key, each in (statistics or {}).items()}
            with with_statistics(embedder.model, copies):
                return depth.profile_of(embedder, views)

        for held_out, roll in rolls.items():
            with self._faults.contained(_DIAGNOSING), self._reading(held_out) as source:
                for name in embedder.reached:
                    standings[self._keys.own(name, held_out)] = roll.standings(name, self._peers)
                views = [batch.views[0] for batch in self._sample(source)]
                if views and (found := self._tried(partial(profile, views))):
                    profiles[held_out] = found
        self._record.start = Start(self._weights(), profiles, standings)

    # Between checks

    def begin_step(self, outlook: Outlook, *, is_troubled: bool) -> None:
        """Listen just before a check. A plain loop is heard only while an episode is open."""
        collector, has_steps = self._collector, outlook.calls < math.inf
        steps = min(math.ceil(_SAMPLES / (collector.samples_in_a_batch or 1)), MOST_STEPS)
        is_near = has_steps and outlook.batches <= steps
        with self._faults.contained(_NOTING):
            if not self._is_sharded and (is_near or is_troubled):
                calls = self._calls_in_a_step[self._entry or ""]
                self._witness.listen(self._entry_module(), None if has_steps else max(calls, 1))
            if (
                outlook.batches * (collector.samples_in_a_batch or 1)
                > collector.settings.max_samples
            ):
                self._journal.tidy()

    def begin_batch(self, batch: Any) -> None:
        with self._faults.contained(_NOTING):
            self._journal.begin_batch(batch)
            self._witness.begin_batch(batch)

    def end_batch(self, step: int, loss: Any, factor: float) -> None:
        with self._faults.contained(_NOTING):
            self._journal.end_batch(step, loss, factor)

    def note_settings(self, optimisers: Iterable[Any], epoch: int | None, step: int | None) -> None:
        with self._faults.contained(_NOTING):
            self._record.training = with_settings(self._record.training, optimisers, epoch, step)

    def release(self) -> None:
        self._witness.pause()

    # A check

    def close_the_notes(self) -> dict[str, float]:
        """A collective: what a report says of the batches since the last check."""
        self._heard, own = self._witness.take(), []
        with self._faults.contained(_NOTING):
            own = self._journal.take()
        training = with_batches(self._record.training, own)
        lost = sum(not math.isfinite(batch.loss) for batch in own) / max(len(own), 1)
        by_rank = self._peers.everyone(lambda: (lost, training))
        lost, self._record.training = max(by_rank, key=lambda e: (e[0], e[1].broke_on_an_input))
        return {LOST_STEPS: lost} if lost else {}

    def forget(self) -> None:
        self._heard = []

    def diagnose(self, alert: Alert, earlier: Diagnosis | None) -> Diagnosis:
        """A collective. `earlier` is of the same episode."""
        record, key = self._record, alert.layer
        history, baseline = record.history_of(key), record.baseline.get(key)
        now, onset = history[-1], order(alert.since_epoch, alert.since_step)
        evidence = Evidence(
            training=record.training,
            checks_since_onset=sum(order(r.epoch, r.step) >= onset for r in history),
            fall=fall_in_words(history, alert.rule),
            is_pretrained=baseline is not None and is_pretrained(baseline),
            batch_size=self._collector.samples_in_a_batch,
            loss_object=loss_in_words(self.loss_object, self._embedder.model),
            weights=self._weights(),
            first_weights=record.start.weights,
        )
        samples: tuple[int, ...] = ()
        with self._faults.contained(_DIAGNOSING):
            names, held_out = self._keys.behind(key)
            if names:
                evidence, samples = self._with_the_layer(evidence, names, held_out)
        with self._faults.contained(_DIAGNOSING):
            if self._embedder.reached and not self._is_sharded:
                evidence = self._with_trainings_own(evidence)
        found = causes.causes_in(evidence, earlier.evidence if earlier else {})
        diagnosis = Diagnosis(
            layer=key,
            epoch=now.epoch,
            step=now.step,
            causes=tuple(found),
            evidence=found,
            module=depth.first_damaged(evidence.depth),
            samples=samples,
            classes=victims.worst_classes(now, baseline),
            groups=victims.worst_groups(now, baseline),
            depth=evidence.depth,
            remedy=next((causes.remedy_for(name, evidence) for name in found), ""),
            safe_rate=causes.safe_rate(evidence) if "learning_rate" in found else None,
        )
        return self._peers.from_rank_zero(lambda: diagnosis)

    def _with_the_layer(
        self, evidence: Evidence, names: list[str], held_out: str
    ) -> tuple[Evidence, tuple[int, ...]]:
        """Of two towers, it takes the one that has lost more."""
        embedder, start, roll = self._embedder, self._record.start, victims.Roll()
        first = start.profiles.get(held_out, depth.Profile())
        with self._reading(held_out) as source:
            views = [batch.views[0] for batch in self._sample(source)]
            found = {n: self._tried(partial(depth.profile_of, embedder, views, n)) for n in names}
            depths = {name: depth.compared(each, first) for name, each in found.items() if each}
            if not depths:
                return evidence, ()
            name = max(depths, key=lambda each: depth.damage(depths[each][-1]))
            fresh = self._tried(partial(experiments.with_batch_statistics, embedder, name, views))
            if source and not source.suffix:
                run_pass(embedder, source, hear=roll)
        before = start.standings.get(self._keys.own(name, held_out), {})
        evidence = replace(
            evidence,
            profile=found[name] or depth.Profile(),
            first_profile=first,
            depth=depths[name],
            with_batch_statistics=fresh,
        )
        return evidence, victims.worst_samples(roll.standings(name, self._peers), before)

    def _with_trainings_own(self, evidence: Evidence) -> Evidence:
        """Its pairs and inputs beside the held-out ones, both in eval mode."""
        embedder, entry, name = self._embedder, self._entry, next(iter(self._embedder.reached))
        with self._reading(FIRST) as source:
            held_out = self._sample(source)
        steps = self._heard_by_rank_zero()
        calls = [step.calls for step in steps if step.calls]
        own = None
        if entry is not None:
            own = self._tried(partial(experiments.calls_on, embedder, name, entry, held_out))
        # Where training calls it once, the other view goes to a teacher, or both are joined.
        if entry is not None and own and not embedder.pair and any(len(c) > 1 for c in calls):
            of_calls = partial(experiments.matching_of_calls, embedder, name, entry)
            matchings = [self._tried(partial(of_calls, each)) for each in (calls, own)]
        else:
            trained = self._tried(partial(self._as_batches, steps)) or []
            of_batches = partial(experiments.matching_of_batches, embedder, name)
            matchings = [self._tried(partial(of_batches, each)) for each in (trained, held_out)]
        return replace(
            evidence,
            trained_pairs=matchings[0],
            held_out_pairs=matchings[1],
            trained_inputs=experiments.inputs_of(calls),
            held_out_inputs=experiments.inputs_of(own or []),
        )

    def _as_batches(self, steps: list[Step]) -> list[Batch]:
        """None if `views=`, which was written for the held-out batches, cannot read training's."""
        source = self._collector.source
        layout = source.reader.layout if source else None
        reader = replace(
            self._collector.settings.reader(), labels=False, groups=None, layout=layout
        )
        try:
            batches = [reader(step.batch) for step in steps if step.batch is not None]
        except Exception:
            return []
        return [b for b in batches if len(b.views) > 1 or self._embedder.pair]

    def _heard_by_rank_zero(self) -> list[Step]:
        """A collective. A forward pass may hold one too, so all ranks run the same."""

        def brought(steps: list[Step], move: Callable[[Any], Any]) -> list[Step]:
            return [Step(move(step.batch), list(map(move, step.calls))) for step in steps]

        stays = self._record.step_routes.stays_on_host
        steps = self._heard
        if self._peers.size > 1:
            on_host = partial(brought, steps, partial(map_tensors, host_copy))
            steps = pickle.loads(self._peers.from_rank_zero(lambda: pickle.dumps(on_host())))
        return brought(steps, partial(to_device, device=self._device, stays=stays))

    @contextmanager
    def _reading(self, held_out: str) -> Iterator[Source | None]:
        """A collective: the batches that the set's baseline was measured on."""
        further, source = self._collector.further.tried.get(held_out), self._collector.source
        with further.taken_up(self._embedder) if further else nullcontext():
            with self._embedder.isolated():
                own = further.source if further else source and source.for_the_baseline()
            yield own

    def _sample(self, source: Source | None) -> list[Batch]:
        """A collective: the first few of rank 0, in batches that fit."""
        most = min(self._embedder.most_rows or _SAMPLES, _SAMPLES)

        def read() -> list[Batch]:
            if source is None:
                return [self._collector.sample] if self._collector.sample else []
            found: list[Batch] = []
            with self._embedder.isolated(), closing(source.batches()) as batches:
                for batch in batches:
                    parts = (batch.take(slice(i, i + most)) for i in range(0, batch.rows, most))
                    for part in (each for each in parts if each.rows > 1):
                        found.append(part.on_host() if self._peers.size > 1 else part)
                        if sum(each.rows for each in found) >= _SAMPLES:
                            return found
            return found

        stays = self._record.step_routes.stays_on_host
        return [batch.to(self._device, stays) for batch in self._peers.from_rank_zero(read)]

    def _tried(self, experiment: Callable[[], _T]) -> _T | None:
        """A collective."""

        def isolated() -> _T:
            with self._embedder.isolated():
                return experiment()

        with self._faults.contained(_DIAGNOSING):
            return self._peers.each(isolated)
        return None

    def _weights(self) -> Weights | None:
        """A collective."""
        return None if self._is_sharded else self._tried(partial(weights_of, self._embedder.model))

    @property
    def _entry(self) -> str | None:
        entry = self._record.start.profiles.get(FIRST, depth.Profile()).entry
        return entry if entry in self._embedder.modules else None

    def _entry_module(self) -> Any:
        """A tap that comes and goes would make a compiled model compile again."""
        if self._entry is None or not self._embedder.runtime.observable:
            return None
        module = self._embedder.modules[self._entry]
        return None if is_compiled(module) or is_compiled(self._embedder.model) else module
