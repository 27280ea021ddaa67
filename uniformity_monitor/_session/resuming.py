"""What happens when a run goes on from a checkpoint: its learning rate, and its story."""

from dataclasses import replace

from uniformity_monitor._core.resume import Resume, story_of
from uniformity_monitor._isolation.randomness import preserved_rng
from uniformity_monitor._session.engine import Engine
from uniformity_monitor._session.healthy import HealthyCheckpoint
from uniformity_monitor._session.rate_limit import RateLimit
from uniformity_monitor._session.rates import Rates


def limit_rates(
    engine: Engine, rates: Rates, resume_lr: float | None, step: int
) -> RateLimit | None:
    """Put `resume_lr` in force, or else the one that an earlier resume of this run was given."""
    record = engine.record
    rate, peak = record.rate_limit or (None, 0.0)
    with engine.faults.contained("Applying resume_lr="):
        if resume_lr and resume_lr != rate:
            with preserved_rng(engine.runtime.device):
                rate, peak = resume_lr, rates.peak(step)
        if rate:
            limit = RateLimit(rates.optimisers, rate, peak)
            limit.attach()
            record.rate_limit = rate, peak
            engine.say(
                f"resume_lr={rate:g} is in force: the learning rate is {limit.in_force():.3g} now, "
                f"and will not exceed {rate:g}."
            )
            return limit
    return None


def note_resume(
    engine: Engine,
    healthy: HealthyCheckpoint,
    point: tuple[int | None, int | None],
    log_step: int,
    rate: float | None,
) -> None:
    """Record that the run goes on from `point`, and after which stop. Call on every rank."""
    record, reporter = engine.record, engine.reporter
    known = record.set_aside or record.stop_reason
    with engine.faults.contained("Reading the earlier attempt"):
        known = known or engine.runtime.peers.from_rank_zero(
            lambda: healthy.read_stop_reason() or reporter.logged_stop()
        )
    record.resumes, record.set_aside = [*record.resumes, Resume(*point, known, rate)], None
    if rate:
        record.training = replace(record.training, rate=None)
    reporter.rewind(log_step)
    if story := story_of(record.resumes[-1:]):
        engine.say(story)
