"""From the sets to a Report for each key, which is the same on every rank."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from uniformity_monitor._core.console import Console
from uniformity_monitor._core.devices import HOST, on_device
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._core.metric_table import (
    ALLOWED_DIMS,
    LAYER_ID,
    LOST_STEPS,
    TRAINING_LOSS,
    WEIGHT_SPIKE,
    warns_only,
)
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._core.position import Position
from uniformity_monitor._data.loaders import CACHE_BYTES
from uniformity_monitor._diagnose.probe import Probe
from uniformity_monitor._diagnose.worst_affected import PerSampleScores
from uniformity_monitor._embed.accumulator import LayerStatistics
from uniformity_monitor._embed.passes import RunningStatistics
from uniformity_monitor._embed.plan import FIRST, Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.isolated import without_autograd
from uniformity_monitor._locate.remedies import with_remedies
from uniformity_monitor._measure.analysis import summarise
from uniformity_monitor._measure.on_request import requested_metric
from uniformity_monitor._measure.similarity import COSINE, Similarity
from uniformity_monitor._measure.statistics import Statistics
from uniformity_monitor._measure.towers import with_joint
from uniformity_monitor._measure.weights import weight_spike
from uniformity_monitor._record.start import Start
from uniformity_monitor._record.training import TrainedBatch, Training, with_batches
from uniformity_monitor._session.result import CheckResult, first_line
from uniformity_monitor._sets.eval_set import SetResult, Sets
from uniformity_monitor._sets.training_outputs import TrainingOutputs
from uniformity_monitor._sinks.base import Embeddings, Projected
from uniformity_monitor.functional._rows import pooled
from uniformity_monitor.report import Report

_PROJECTOR_ROWS = 2048
_NO_BASELINE = (
    "There is no baseline, since a stream of training batches cannot be read ahead. Set held_out=."
)


def why_unmeasurable(plan: Plan, sets: Sets) -> Exception | None:
    """Return the error that a check would be lost to before it ran the model, if any."""
    return plan.error or (None if sets[FIRST].is_passive else plan.missing_route)


def embed_sets(plan: Plan, runner: Runner, sets: Sets) -> dict[str, SetResult]:
    """Return this rank's embeddings of each set. Call on every rank."""
    results = {}
    if error := why_unmeasurable(plan, sets):
        if isinstance(error, SetupError) and not plan.error:
            error = with_remedies(error, runner, sets[FIRST])
        results[FIRST] = SetResult(error=error)
    for key, eval_set in sets.items():
        if not (FIRST in results and results[FIRST].error):
            early = eval_set.take_early_result()
            results[key] = early or eval_set.embed(plan.embedder(runner, key))
        eval_set.on_check_end()
    return results


def measure_check(
    at: Position,
    results: Mapping[str, SetResult],
    plan: Plan,
    runner: Runner,
    console: Console,
    training_outputs: TrainingOutputs,
) -> CheckResult:
    """Return a check's reports, which have not been judged yet. Call on every rank."""
    keys, take_outputs = plan.keys, partial(training_outputs.take, plan.unverified)
    reports, embeddings = _make_reports(results, plan, runner, console, take_outputs)
    skipped = _count_skipped(results[FIRST], runner.peers, console)
    for key, report in reports.items():
        is_of_the_set = key not in map(keys.of_training, plan.unverified)
        counts = {"skipped_batches": skipped} if skipped and is_of_the_set else {}
        metrics = {**report.metrics, **counts}
        reports[key] = replace(report, epoch=at.epoch, step=at.step, metrics=metrics)
    failures = {
        keys.of(name, set_key): first_line(result.error)
        for set_key, result in results.items()
        for name in plan.settings.layers
        if result.error
    }
    return CheckResult(at, reports, embeddings=embeddings, failures=failures)


def described(reports: Mapping[str, Report], plan: Plan) -> dict[str, Report]:
    """Add to each report what the plan knows of its layer."""
    return {
        key: replace(report, reference={**report.reference, **plan.reference_of(key)})
        for key, report in reports.items()
    }


def with_earlier_layers(result: CheckResult, earlier: Mapping[str, Report]) -> CheckResult:
    """Keep what is known of each layer, in a resumed run's check before any step is traced."""
    reports = dict(result.reports)
    for key in (key for key in reports if key in earlier and earlier[key].dim == reports[key].dim):
        known = {n: v for n, v in earlier[key].reference.items() if n in (ALLOWED_DIMS, LAYER_ID)}
        reports[key] = replace(reports[key], reference={**reports[key].reference, **known})
    return replace(result, reports=reports)


def with_lost_steps(result: CheckResult, share: float) -> CheckResult:
    """Add to each report the share of training batches whose loss was not finite, if any were."""
    if not share:
        return result
    reports = {
        key: replace(report, metrics={**report.metrics, LOST_STEPS: share})
        for key, report in result.reports.items()
        if not warns_only(report)
    }
    return replace(result, reports=result.reports | reports)


def with_loss(result: CheckResult, loss: float | None) -> CheckResult:
    """Add the training loss to each report, so that every curve can be read beside it."""
    if loss is None:
        return result
    reports = result.reports.items()
    return replace(
        result,
        reports={k: replace(r, reference={**r.reference, TRAINING_LOSS: loss}) for k, r in reports},
    )


def _make_reports(
    results: Mapping[str, SetResult],
    plan: Plan,
    runner: Runner,
    console: Console,
    training_outputs: Callable[[], LayerStatistics] = dict,
) -> tuple[dict[str, Report], Embeddings]:
    """Merge all ranks' embeddings into reports. One rank's error is raised on all.

    Call on every rank. An error in a further set costs only that set, unless `strict` is set.
    """
    keys, peers, device = plan.keys, runner.peers, runner.device

    def own() -> LayerStatistics:
        trained = {keys.of_training(name): each for name, each in training_outputs().items()}
        captured: LayerStatistics = {}
        for set_key, result in results.items():
            if result.error and (set_key == FIRST or plan.settings.strict):
                raise result.error
            captured |= {keys.of(name, set_key): each for name, each in result.statistics.items()}
        for name in (name for name in plan.further if name not in keys.further):
            captured = {
                key: each for key, each in captured.items() if key not in keys.of_layer(name)
            }
        target = device if peers.size == 1 else HOST
        return {key: each.to(target) for key, each in (captured | trained).items()}

    def combine(by_rank: list[LayerStatistics]) -> tuple[dict[str, Report], Embeddings]:
        reports, embeddings = _reports(peers.one_for_each_shard(by_rank), plan, device, console)
        return described(reports, plan), embeddings

    with without_autograd(), on_device(device):
        mine = peers.run_on_all(own)
        if peers.size > 1:
            _require_room_to_gather(sum(each.nbytes for each in mine.values()), peers, device)
        return peers.combined(lambda: mine, combine)


def measure_baseline(
    plan: Plan, runner: Runner, sets: Sets, console: Console, statistics: RunningStatistics | None
) -> tuple[dict[str, Report], Start]:
    """Return the reports of the untrained model, and what a diagnosis will compare with.

    `statistics` are BatchNorm's from before the first forward pass. Call on every rank.
    """
    probe = Probe(plan, runner, sets, console)
    with runner.isolated():
        first = sets[FIRST].for_baseline(runner.limit.rows)
    if first is None:
        console.say_once("baseline", _NO_BASELINE)
        return {}, probe.measure_start({FIRST: PerSampleScores()}, statistics)
    spike = runner.peers.from_rank_zero(
        lambda: None if runner.runtime.is_sharded else weight_spike(runner.model)
    )
    scores, results = {key: PerSampleScores() for key in sets}, {}
    for key, eval_set in {**sets, FIRST: first}.items():
        embedder = plan.embedder(runner, key)
        results[key] = eval_set.embed(embedder, statistics=statistics, on_batch=scores[key])
        if results[FIRST].error:
            break
    of_the_weights = {} if spike is None else {WEIGHT_SPIKE: spike}
    baseline = {
        key: replace(report, epoch=0, step=0, reference={**report.reference, **of_the_weights})
        for key, report in _make_reports(results, plan, runner, console)[0].items()
    }
    return baseline, probe.measure_start(scores, statistics)


def with_training_losses(
    training: Training, batches: Sequence[TrainedBatch], peers: Peers
) -> tuple[Training, float]:
    """Add the batches since the last check, and return the share whose loss was not finite.

    The rank with the most such batches speaks for all. Call on every rank.
    """
    lost = sum(not math.isfinite(batch.loss) for batch in batches) / max(len(batches), 1)
    by_rank = peers.all_gather(lambda: (with_batches(training, batches), lost))
    return max(by_rank, key=lambda each: (each[1], each[0].broke_on_an_input))


def _count_skipped(first: SetResult, peers: Peers, console: Console) -> int:
    """Return how many batches all ranks skipped, and tell the user once. Call on every rank."""
    by_shard = peers.one_for_each_shard(peers.all_gather(lambda: (first.skipped, first.varies)))
    skipped = sum(count for count, _ in by_shard)
    if any(varies for _, varies in by_shard):
        console.say_once(
            "varies",
            "The held-out samples vary between checks, and so will the curves. A stream is held "
            f"fixed up to {CACHE_BYTES // 2**20} MiB, so lower max_samples=, or give a Dataset.",
        )
    if skipped:
        console.say_once(
            "skipped",
            f"Batches that were empty, or one sample that failed, are skipped: {skipped}.",
        )
    return skipped


def _reports(
    by_shard: list[LayerStatistics], plan: Plan, device: torch.device, console: Console
) -> tuple[dict[str, Report], Embeddings]:
    settings, keys, towers = plan.settings, plan.keys, plan.keys.towers
    stated = {k: each.similarity for name, each in plan.routed.items() for k in keys.of_layer(name)}
    # Training may not have run an unverified layer since the last check.
    optional = set(map(keys.of_training, plan.unverified))

    def similarity(key: str) -> Similarity:
        return stated.get(key) or settings.similarity or COSINE

    reports: dict[str, Report] = {}
    embeddings = {}
    for key in (key for key in by_shard[0] if all(key in part for part in by_shard)):
        merged = Statistics.merged((part[key] for part in by_shard), device)
        if key in towers:
            first, second = towers[key]
            if first in reports and second in reports:
                joined = with_joint(reports[first], reports[second], merged, similarity(first))
                names = (first, second, key) if settings.pair else (first, second)
                reports |= zip(names, joined, strict=False)
        elif merged.seen or key not in optional:
            report = summarise(merged, similarity(key))
            metrics = dict(report.metrics)
            for extra in settings.extra_metrics:
                with console.contained(f"Computing {extra}"):
                    metrics |= requested_metric(extra, merged)
            reports[key] = replace(report, metrics=metrics)
            if settings.embedding_projector:
                embeddings[key] = _projected(merged)
    return reports, embeddings


def _projected(merged: Statistics) -> Projected:
    """Labels and groups each keep their own rows, which are the same unless they are many."""
    known = {"label": merged.labelled, "group": merged.grouped}
    parts = {name: each.batches(merged.capacity) for name, each in known.items() if each.seen}
    if (
        len({each.seen for each in known.values() if each.seen}) > 1
        or merged.seen > merged.capacity
    ):
        parts = dict(list(parts.items())[:1])
    rows = pooled(next(iter(parts.values()))[0]) if parts else merged.sample()
    names = {"label": {}, "group": merged.group_names}
    columns = {
        name: [names[name].get(n, str(n)) for n in pooled(own[1])[:_PROJECTOR_ROWS].tolist()]
        for name, own in parts.items()
    }
    return Projected(rows[:_PROJECTOR_ROWS].float().cpu().numpy(), columns)


def _require_room_to_gather(nbytes: int, peers: Peers, device: torch.device) -> None:
    """NCCL stages a gather on rank 0's device, and running out inside it would hang the others."""
    needed = (peers.size + 1) * max(peers.all_gather(lambda: nbytes))
    peers.from_rank_zero(lambda: len(torch.empty(needed, dtype=torch.uint8, device=device)))
