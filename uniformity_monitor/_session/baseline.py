"""Take the baseline, and decide which of its reports later checks may be compared with."""

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto

from uniformity_monitor._core.console import Console
from uniformity_monitor._embed.embedder import Embedded
from uniformity_monitor._embed.plan import FIRST, TRAINING_SUFFIX, Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.isolated import has_lazy_tensors
from uniformity_monitor._locate.planning import differing_layers, sample_embeddings
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._record.record import Record
from uniformity_monitor._session.measuring import described, measure_baseline
from uniformity_monitor._sets.eval_set import Sets
from uniformity_monitor.report import Report
from uniformity_monitor.rules._intact import is_usable


class _State(Enum):
    WANTED = auto()
    TAKEN = auto()
    LOADED = auto()
    """A loaded record has replaced the one that this fit took, and so is published too."""
    NONE = auto()
    """This fit takes none, as after a resume. The record may hold an earlier one."""


class BaselineTaker:
    """Knows whether a Session still has a baseline to take. Call each method on every rank."""

    def __init__(self, runner: Runner, console: Console, *, is_wanted: bool) -> None:
        self._runner, self._console = runner, console
        self._state = _State.WANTED if is_wanted else _State.NONE

    @property
    def is_wanted(self) -> bool:
        return self._state is _State.WANTED

    @property
    def is_to_be_published(self) -> bool:
        return self._state in (_State.TAKEN, _State.LOADED)

    def cancel(self) -> None:
        self._state = _State.NONE

    def on_load(self) -> None:
        self._state = _State.LOADED if self.is_to_be_published else _State.NONE

    def is_due(self, record: Record, plan: Plan) -> bool:
        is_missing = self.is_wanted and not record.baseline
        return is_missing and bool(plan.routed) and not has_lazy_tensors(self._runner.model)

    def take(self, record: Record, plan: Plan, sets: Sets, trace: Trace | None) -> Record:
        statistics = trace.statistics if trace else None
        baseline, start = measure_baseline(plan, self._runner, sets, self._console, statistics)
        self._state = _State.TAKEN if baseline else _State.WANTED
        return replace(record, baseline=baseline, start=start)

    def sample(self, guess: Plan) -> Embedded | None:
        """Return a few embeddings by the guessed plan, if the baseline was taken by that."""
        return sample_embeddings(guess, self._runner) if self._state is _State.TAKEN else None

    def without_stale_layers(
        self, record: Record, guess: Plan, plan: Plan, guessed: Embedded, *, can_retake: bool
    ) -> Record:
        stale = _stale_layers(guess, plan, self._runner, guessed, can_retake=can_retake)
        origins = {key: guess.keys.origin(key)[0] for key in record.baseline}
        kept = {key: own for key, own in record.baseline.items() if stale.isdisjoint(origins[key])}
        self._state = _State.TAKEN if kept else _State.WANTED
        return replace(record, baseline=described(kept, plan))


def _stale_layers(
    guess: Plan, plan: Plan, runner: Runner, guessed: Embedded, *, can_retake: bool
) -> set[str]:
    """Return the layers whose baseline, taken by the `guess`, must go. Call on every rank.

    While the weights are the first ones, all go if the plan measures anything differently or more.
    """
    now = sample_embeddings(plan, runner)
    # If neither plan can embed the sample, nothing shows that they agree.
    differing = differing_layers(now, guessed, runner.peers)
    differing = set(guess.routed) if runner.peers.any_of(not now) else differing
    has_other_views = guess.sets[FIRST].contents != plan.sets[FIRST].contents
    is_outdated = runner.peers.any_of(bool(differing) or has_other_views)
    return set(guess.routed) if is_outdated and can_retake else differing


def is_a_usable_start(baseline: Mapping[str, Report], plan: Plan) -> bool:
    return all(is_usable(baseline[key]) for key in plan.keys.required(baseline))


def comparable_baseline(baseline: dict[str, Report], plan: Plan) -> dict[str, Report]:
    """Drop the baseline of each layer whose checks do not match the monitor's own route."""
    foreign = [name for name, agrees in plan.agreement.items() if not agrees]
    if plan.sets[FIRST].key_suffix == TRAINING_SUFFIX:
        foreign += plan.unverified
    left_out = {key for name in foreign for key in plan.keys.of_layer(name)}
    return {key: report for key, report in baseline.items() if key not in left_out}
