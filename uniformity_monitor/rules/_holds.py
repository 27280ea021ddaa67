"""The evidence that holds back a stop, though a measure is past its line."""

from dataclasses import dataclass

from uniformity_monitor._core.measurement import Measurement
from uniformity_monitor._core.metric_table import (
    CLASSES,
    METRICS,
    NEEDED_DIMS,
    SUPERVISED,
    TRAIN_MODE_RANK,
    TRAIN_MODE_SPREAD,
)
from uniformity_monitor.rules._quality import (
    first_quality,
    has_risen,
    is_too_easy,
    keeps_pretrained_quality,
    main_quality,
)
from uniformity_monitor.rules._readings import (
    CLOSENESS,
    NON_ZERO,
    RANK,
    SIZE,
    followed_values,
    is_a_vaes_code,
    is_measurable,
    is_spread_out,
    is_supervised,
    scaled_floor,
)
from uniformity_monitor.rules._run_state import RunState
from uniformity_monitor.rules._thresholds import CLIMB, LOW_RANK, ROUNDING_SPREAD, SMALL_SPREAD


@dataclass(frozen=True)
class Hold:
    """While one applies, no check is bad, and a mild fall is not warned of."""

    text: str
    """The words that follow "no stop"."""
    warns: bool = False
    """Whether a measure that is past the line for a bad check is still warned of."""
    is_in_doubt: bool = True
    """Whether the layer cannot be called healthy meanwhile."""


def warming_up(run: RunState) -> Hold | None:
    """An untrained network looks collapsed, and pretrained BatchNorm layers adapt to new data."""
    now, start = run.report, run.start
    if not run.has_a_warmup:
        return None
    # Adapting raises the spread and the rank, and damage lowers them.
    is_damaged = run.pretrained and any(now.metrics[m] < start.metrics[m] for m in ("spread", RANK))
    if not run.warmup_reason or is_damaged:
        return None
    text = f"until the warm-up ends: {run.warmup_reason}"
    was_healthy = run.has_been_healthy or run.must_keep_its_quality
    return Hold(text, warns=was_healthy and not run.pretrained)


def lagging_batchnorm(run: RunState) -> Hold | None:
    now = run.report
    in_training = now.reference.get(TRAIN_MODE_SPREAD, 0)
    if in_training < max(2 * now.metrics["spread"], SMALL_SPREAD):
        return None
    # BatchNorm spreads out even what has collapsed before it, but cannot give it more directions.
    if now.reference.get(TRAIN_MODE_RANK, 0) < scaled_floor(now, LOW_RANK):
        return None
    text = f"while BatchNorm's statistics lag: in train mode the spread is {in_training:.2g}"
    return Hold(text, warns=not run.warmup_reason)


def one_class(run: RunState) -> Hold | None:
    evidence = run.report.reference
    if evidence.get(CLASSES) != 1 or not evidence.get(SUPERVISED, 1):
        return None
    return Hold("while the held-out samples are all of one class, which the loss draws together")


def good_quality(run: RunState, measure: str, since: Measurement) -> Hold | None:
    now = run.report
    metric = first_quality(now)
    if keeps_pretrained_quality(run) and not (measure == RANK and is_too_easy(run)):
        text = "while the pretrained model keeps its quality"
    elif has_risen(now, since, metric):
        text = f"while {METRICS[metric].label} is clearly above {since.metrics[metric]:.2f}"
    else:
        return None
    # One quality cannot show all that is lost with the directions, or in a narrow cone.
    may_be_harm = not is_supervised(now) if measure == RANK else not is_spread_out(now)
    return Hold(text, warns=may_be_harm, is_in_doubt=False)


def climbing(run: RunState, measure: str) -> Hold | None:
    """A network that leaves its untrained state often dips first, and climbs back slowly."""
    values = [followed_values(each).get(measure, 0) for each in run.recent if is_measurable(each)]
    if not values or values[-1] <= CLIMB * min(values) or measure == CLOSENESS:
        return None
    return Hold(f"while it is still climbing from {min(values):.3g}", warns=measure == RANK)


def pruned_code(run: RunState) -> Hold | None:
    if not is_a_vaes_code(run.report):
        return None
    text = "for a VAE's rank, since its prior switches off what the decoder can spare"
    return Hold(text, warns=True, is_in_doubt=False)


def nothing_to_judge_by(run: RunState) -> Hold | None:
    if not run.pretrained or main_quality(run) or NEEDED_DIMS in run.report.reference:
        return None
    text = "without labels or a second view, which would tell whether this is harm"
    return Hold(text, warns=True)


def on_a_fall(run: RunState, measure: str, since: Measurement | None = None) -> Hold | None:
    """Quality is compared with `since`, which by default is the check that set the reference."""
    return _strongest(
        one_class(run),
        good_quality(run, measure, since or run.reference(measure).report or run.start),
        warming_up(run),
        None if run.has_been_healthy else climbing(run, measure),
        lagging_batchnorm(run),
        pruned_code(run) if measure == RANK else None,
        nothing_to_judge_by(run),
    )


def on_a_floor(run: RunState, measure: str, *, is_under: bool) -> Hold | None:
    """Under the floor, a run without labels in its loss must still be improving."""
    metric = first_quality(run.report)
    worst = min(run.recent, key=lambda report: report.metrics.get(metric, 1))
    since = worst if is_under and not is_supervised(run.report) else run.start
    return on_a_fall(run, measure, since)


def on_nearly_one_point(run: RunState) -> Hold | None:
    """No quality excuses it, and no warm-up excuses a layer that has been healthy."""
    now = run.report
    if not is_measurable(now) or now.metrics["spread"] < ROUNDING_SPREAD:
        return lagging_batchnorm(run)
    early = None if run.has_been_healthy else warming_up(run) or climbing(run, "spread")
    return _strongest(one_class(run), early, lagging_batchnorm(run))


def on_tiny_means(run: RunState, floor: float) -> Hold | None:
    """Means that are far smaller than their noise can have any quality."""
    early = None if run.reference(SIZE).value >= floor else climbing(run, SIZE)
    return _strongest(warming_up(run), early, lagging_batchnorm(run))


def on_zero_rows(run: RunState) -> Hold | None:
    """No quality excuses them, since it is measured on the other rows."""
    early = None if run.has_been_healthy else climbing(run, NON_ZERO)
    return _strongest(one_class(run), warming_up(run), early, lagging_batchnorm(run))


def on_quality(run: RunState, metric: str) -> Hold | None:
    """The warm-up excuses only the loss of what random weights or old statistics had scored."""
    is_learnt = has_risen(run.reference(metric).report or run.start, run.start, metric)
    is_learnt |= run.must_keep_its_quality and not run.pretrained
    return _strongest(None if is_learnt else warming_up(run), lagging_batchnorm(run))


def _strongest(*holds: Hold | None) -> Hold | None:
    return min(filter(None, holds), key=lambda hold: hold.warns, default=None)
