"""Decide which reports of the baseline later checks may be compared with."""

from collections.abc import Collection, Mapping

from uniformity_monitor._embed.embedder import Embedded
from uniformity_monitor._embed.plan import FIRST, TRAINING_SUFFIX, Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._locate.planning import differing_layers, sample_embeddings
from uniformity_monitor.report import Report
from uniformity_monitor.rules._intact import is_usable


def stale_layers(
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


def without_layers(
    baseline: Mapping[str, Report], plan: Plan, names: Collection[str]
) -> dict[str, Report]:
    origins = {key: plan.keys.origin(key)[0] for key in baseline}
    return {key: each for key, each in baseline.items() if set(names).isdisjoint(origins[key])}


def is_a_usable_start(baseline: Mapping[str, Report], plan: Plan) -> bool:
    return all(is_usable(baseline[key]) for key in plan.keys.required(baseline))


def comparable_baseline(baseline: dict[str, Report], plan: Plan) -> dict[str, Report]:
    """Drop the baseline of each layer whose checks do not match the monitor's own route."""
    foreign = [name for name, agrees in plan.agreement.items() if not agrees]
    if plan.sets[FIRST].key_suffix == TRAINING_SUFFIX:
        foreign += plan.unverified
    left_out = {key for name in foreign for key in plan.keys.of_layer(name)}
    return {key: report for key, report in baseline.items() if key not in left_out}
