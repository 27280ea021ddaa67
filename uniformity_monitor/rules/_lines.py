"""Work out each row of the table at one check: its value, and the lines that it must not pass."""

from dataclasses import dataclass, replace

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import (
    BALANCED,
    COMPARES,
    IGNORES_MEAN,
    IGNORES_SCALE,
    is_joint,
)
from uniformity_monitor.rules import _holds as holds
from uniformity_monitor.rules._advice import (
    CHECK_FOR_DEAD_UNITS,
    CHECK_THE_KL_TERM,
    CHECK_THE_MEAN,
    CHECK_THE_ORDER,
)
from uniformity_monitor.rules._descriptions import (
    describe_chance,
    describe_fall,
    describe_rank,
    describe_size,
    describe_spread,
    describe_views,
    describe_zero_rows,
)
from uniformity_monitor.rules._holds import Hold
from uniformity_monitor.rules._quality import (
    QualityDrop,
    drop_from_best,
    drop_from_pretrained,
    has_risen,
    keeps_pretrained_quality,
    main_quality,
)
from uniformity_monitor.rules._readings import (
    CLOSENESS,
    NON_ZERO,
    RANK,
    SIZE,
    are_views_unrelated,
    beats_chance,
    chance_line,
    count,
    directions_needed,
    has_measurable_rank,
    has_no_use_for_zero,
    is_a_vaes_code,
    is_measurable,
    is_paired,
    is_point,
    is_supervised,
    is_zero,
    non_zero_share,
    normalised_quality,
    own_qualities,
    room_for_spread,
    sampling_noise,
    scaled_floor,
    size,
    view_distance,
)
from uniformity_monitor.rules._run_state import RunState
from uniformity_monitor.rules._thresholds import (
    CEILING,
    LARGE_CHANGE,
    MIN_SAMPLES,
    WARNING_SHARE,
    WEAK_EVIDENCE,
)


@dataclass(frozen=True)
class TableRow:
    """One row of the table at one check."""

    name: str
    metric: str
    value: float
    warned: float
    bad: float | None
    """The line for a bad check, or None in a row that only warns."""
    recovered: float
    """The line that ends a warning, which keeps a value near `warned` from raising many."""
    description: str
    reference: float | None = None
    hold: Hold | None = None
    to_check: tuple[str, ...] | None = None
    higher_is_worse: bool = False

    def is_past(self, line: float | None) -> bool:
        if line is None:
            return False
        return self.value > line if self.higher_is_worse else self.value < line


def _floor(name: str, metric: str, value: float, bad: float, warned: float, text: str) -> TableRow:
    warned = max(warned, bad)
    return TableRow(name, metric, value, warned, bad, LARGE_CHANGE * warned, text)


def _fall(name: str, metric: str, value: float, level: float, left: float, text: str) -> TableRow:
    """The warning comes at three quarters of the fall, but at no more than twice the line."""
    warned = level * min(1 - WARNING_SHARE * (1 - left), 2 * left)
    recovered = min((level + warned) / 2, 2 * warned)
    return TableRow(name, metric, value, warned, level * left, recovered, text, level)


def _fallen(run: RunState, measure: str, level: float | None) -> str:
    is_the_baselines = run.reference(measure).report is run.baseline
    return describe_fall(
        level, is_the_baselines=is_the_baselines, digits=3 if measure == RANK else 2
    )


# Quality


def quality_against_pretrained(run: RunState, *, lost: float) -> TableRow | None:
    return _quality("quality against the pretrained model", run, drop_from_pretrained(run), lost)


def quality_against_best(run: RunState, *, lost: float) -> TableRow | None:
    return _quality("quality against its best", run, drop_from_best(run), min(lost, CEILING))


def _quality(name: str, run: RunState, drop: QualityDrop | None, lost: float) -> TableRow | None:
    # A drop in pair retrieval may be either tower's fault, so only the joint report tells of it.
    if drop is None or drop.metric == "pair_retrieval":
        return None
    warned, bad, recovered = (drop.line(s * lost) for s in (WARNING_SHARE, 1, WARNING_SHARE / 2))
    hold = holds.on_quality(run, drop.metric)
    return TableRow(
        name, drop.metric, drop.now, warned, bad, recovered, str(drop), drop.level, hold
    )


def nothing_learnt(run: RunState, *, checks: int) -> TableRow | None:
    """One quality that beats chance and the untrained network is enough."""
    now = run.report
    metrics = own_qualities(now)
    if BALANCED in metrics and has_risen(now, run.start, "knn_accuracy"):
        # Balanced accuracy is far noisier where some classes have only a few samples.
        metrics.append("knn_accuracy")
    lines = {metric: _unlearnt_line(run, metric) for metric in metrics}
    metric = max(lines, key=lambda name: now.metrics[name] - lines[name], default=None)
    if metric is None or (run.pretrained and main_quality(run)) or max(lines.values()) >= CEILING:
        return None
    value, line = now.metrics[metric], lines[metric]
    # Views draw closer before they find each other among many.
    if not beats_chance(now, metric, line) and is_paired(now) and not are_views_unrelated(now):
        return None
    text = f"nothing is being learnt, since {describe_chance(now, metric)}"
    if line > chance_line(now, metric):
        text += f" and the untrained network had {run.start.metrics[metric]:.2g}"
    row = TableRow("quality against no training", metric, value, line, None, line, text)
    is_early = run.checks_since_warmup <= checks
    hold = Hold(f"and no warning until {checks} checks after the warm-up") if is_early else None
    return replace(row, hold=hold, to_check=CHECK_THE_ORDER)


def _unlearnt_line(run: RunState, metric: str) -> float:
    """An untrained network that is halfway to perfect may be as good as a sound run gets."""
    now, start = run.report, run.start
    is_poor = run.baseline and not run.pretrained and normalised_quality(start, metric) < 1 / 2
    untrained = start.metrics.get(metric, 0) if is_poor else 0
    return max(chance_line(now, metric), untrained + sampling_noise(now, metric, untrained))


# Spread and size


def spread_floor(run: RunState, *, bad: float, warned: float) -> TableRow | None:
    now = run.report
    if is_joint(now) or not (is_measurable(now) or is_zero(now)):
        return None
    if now.reference.get(IGNORES_MEAN) and not is_point(now):
        return None
    spread, level = 0.0 if is_zero(now) else now.metrics["spread"], run.reference("spread").value
    fell_from = level if level > LARGE_CHANGE * spread else None
    # Many pretrained encoders have a large mean by design.
    warned = warned * _most_spread(now) if _reads_angles(now) and not run.pretrained else bad
    lead = _lead(now, is_under=spread < bad)
    text = lead + describe_spread(now, _fallen(run, "spread", fell_from), explains=not lead)
    row = _floor("spread", "spread", spread, bad, warned, text)
    hold = (
        holds.on_nearly_one_point(run)
        if spread < bad
        else holds.on_a_floor(run, "spread", is_under=False)
    )
    return replace(row, reference=fell_from, hold=hold)


def spread_fall(run: RunState, *, left: float) -> TableRow | None:
    now, best = run.report, run.reference("spread")
    if not (is_measurable(now) and best.value) or now.reference.get(IGNORES_MEAN):
        return None
    # Under a dot product or a linear head, a shared mean can be of use, as popularity is.
    left *= 1 if _reads_angles(now) else WEAK_EVIDENCE
    name, text = (
        "spread against its reference",
        describe_spread(now, _fallen(run, "spread", best.value)),
    )
    level = min(best.value, _most_spread(now))
    row = _fall(name, "spread", now.metrics["spread"], level, left, text)
    to_check = CHECK_THE_MEAN if keeps_pretrained_quality(run) else None
    hold = holds.on_a_fall(run, "spread")
    return replace(row, reference=best.value, hold=hold, to_check=to_check)


def size_fall(run: RunState, *, left: float) -> TableRow | None:
    now, best = run.report, run.reference(SIZE)
    if not (is_measurable(now) and best.value) or _reads_angles(now):
        return None
    # A head makes up for smaller embeddings with larger weights.
    left *= 1 if now.reference.get(COMPARES) else WEAK_EVIDENCE
    name, text = "size against its reference", describe_size(now, best.value)
    row = _fall(name, SIZE, size(now), best.value, left, text)
    return replace(row, hold=holds.on_a_fall(run, SIZE))


def non_zero_fall(run: RunState, *, left: float) -> TableRow | None:
    """The other measures leave out zero rows, and so do not see them multiply."""
    now, best = run.report, run.reference(NON_ZERO)
    share, finite = non_zero_share(now), now.n_samples + count(now, "zero_rows")
    if share >= best.value or finite < MIN_SAMPLES or not has_no_use_for_zero(now):
        return None
    text = describe_zero_rows(now, best.value)
    row = _fall("share of embeddings that are not zero", NON_ZERO, share, best.value, left, text)
    return replace(row, hold=holds.on_zero_rows(run), to_check=CHECK_FOR_DEAD_UNITS)


def latent_size_floor(run: RunState, *, bad: float) -> TableRow | None:
    now = run.report
    if not is_measurable(now) or not is_a_vaes_code(now):
        return None
    text = (
        f"the means have a size of {size(now):.2g}, where the prior has 1 in each dimension, so "
        "the decoder gets mostly noise"
    )
    row = _floor("size of a VAE's means", SIZE, size(now), bad, bad, text)
    return replace(row, hold=holds.on_tiny_means(run, bad), to_check=CHECK_THE_KL_TERM)


def _lead(report: Measurement, *, is_under: bool) -> str:
    """Return the words before a low spread's numbers. A count of zero rows needs none."""
    if is_zero(report):
        return ""
    if is_point(report):
        return "every embedding points the same way: "
    return "the embeddings are nearly one point: " if is_under else ""


def _most_spread(report: Measurement) -> float:
    """A loss that draws each class together leaves little spread if one class dominates."""
    return room_for_spread(report) if is_supervised(report) else 1


def _reads_angles(report: Measurement) -> bool:
    """Return whether the loss reads only the embeddings' directions, or is not known."""
    evidence = report.reference
    return bool(evidence.get(IGNORES_SCALE, 1)) and not evidence.get(IGNORES_MEAN)


# Rank


def rank_floor(run: RunState, *, bad: float, warned: float) -> TableRow | None:
    now, level = run.report, run.reference(RANK).value
    if not has_measurable_rank(now):
        return None
    rank, lines = now.metrics[RANK], (scaled_floor(now, bad), scaled_floor(now, warned))
    fell_from = level if level > LARGE_CHANGE * rank else None
    row = _floor("rank", RANK, rank, *lines, describe_rank(now, _fallen(run, RANK, fell_from)))
    hold = holds.on_a_floor(run, RANK, is_under=rank < lines[0])
    return replace(row, reference=fell_from, hold=hold)


def rank_fall(run: RunState, *, left: float) -> TableRow | None:
    now, best = run.report, run.reference(RANK)
    if not has_measurable_rank(now) or not best.value:
        return None
    level, text = (
        min(best.value, directions_needed(now)),
        describe_rank(now, _fallen(run, RANK, best.value)),
    )
    row = _fall("rank against its reference", RANK, now.metrics[RANK], level, left, text)
    return replace(row, reference=best.value, hold=holds.on_a_fall(run, RANK))


# Views


def view_distance_rise(run: RunState, *, bad: float, times: float) -> TableRow | None:
    now, closest = run.report, run.reference(CLOSENESS).value
    if not is_paired(now) or not closest:
        return None
    level = 1 / closest
    warned = max(WARNING_SHARE * bad, times * level if level > bad else min(times * level, CEILING))
    return TableRow(
        "distance between views",
        "alignment",
        view_distance(now),
        warned,
        max(bad, warned),
        (warned + level) / 2,
        f"{describe_views(now)}, up from {level:.0%}",
        level,
        holds.on_a_fall(run, CLOSENESS),
        higher_is_worse=True,
    )
