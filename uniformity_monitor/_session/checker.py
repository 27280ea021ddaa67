"""The steps of one check: measure, judge, diagnose and publish."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from uniformity_monitor._core.alert import Alert
from uniformity_monitor._core.position import Position
from uniformity_monitor._diagnose.diagnoser import problems_among
from uniformity_monitor._diagnose.probe import Probe
from uniformity_monitor._embed.plan import FIRST
from uniformity_monitor._record.record import Record
from uniformity_monitor._session import judging, measuring
from uniformity_monitor._session.components import Components
from uniformity_monitor._session.evidence import EvidenceCollector
from uniformity_monitor._session.first_step import CHECKING, FirstStep, Phase
from uniformity_monitor._session.result import CheckResult, lost_check
from uniformity_monitor._sets.eval_set import SetResult
from uniformity_monitor._sets.training_outputs import TrainingOutputs
from uniformity_monitor._sinks.base import scalars_of
from uniformity_monitor.report import Report
from uniformity_monitor.rules._episodes import open_alerts


class Checker:
    """Call each method on every rank."""

    def __init__(self, shared: Components, first_step: FirstStep) -> None:
        self.last: CheckResult | None = None
        self.training_outputs = TrainingOutputs(shared.runner)
        self._shared, self._keeper, self._planner = shared, shared.keeper, shared.planner
        self._first_step, self._rules = first_step, shared.runner.settings.rules
        self._evidence = EvidenceCollector(shared.runner, self._rules)
        self._was_loaded = False
        self._alerts_before = 0
        self._loss: float | None = None

    def on_train_start(self) -> None:
        self._evidence.on_train_start()

    def on_load(self) -> None:
        """A loaded record's stop stands until a check succeeds."""
        self._was_loaded = True

    def is_new(self, at: Position) -> bool:
        """Return whether these weights are still unchecked, in this run and the one it resumes."""
        stored = self._keeper.stored.last_report(self._planner.plan.keys.logged)
        checked = [(each.epoch, each.step) for each in (self.last and self.last.at, stored) if each]
        is_new = at.is_evaluation or (at.epoch, at.step) not in checked
        return is_new and self._first_step.phase is not Phase.WAITING

    def begin(self, at: Position) -> None:
        self.last, self._alerts_before = CheckResult(at), len(self._keeper.stored.alerts)

    def lose(self, at: Position, error: Exception) -> CheckResult:
        self._shared.console.report(CHECKING, error)
        keys = self._planner.plan.keys
        return lost_check(at, keys.required(keys.logged), error)

    def publish(self, result: CheckResult) -> None:
        shared, keeper = self._shared, self._keeper
        self.last, logged = replace(result, embeddings={}), self._planner.plan.keys.logged
        keeper.add_alerts(judging.blind_alerts(result.failures, logged, keeper.stored, result.at))
        shared.retracer.on_check(has_new_alerts=len(keeper.stored.alerts) > self._alerts_before)
        shared.logger.write_check(keeper.current, result)

    def repeat(self, at: Position, reports: dict[str, Report], alerts: list[Alert]) -> CheckResult:
        """Count the reports of weights that have been put back as the latest check."""
        self.last = CheckResult(at, reports, alerts, self._scalars_of(reports))
        return self.last

    def note_losses(self) -> float:
        """Record the losses since the last check, and return the share that was not finite."""
        batches, peers = self._shared.diagnoser.take_batches(), self._shared.runner.peers
        training, lost = measuring.with_training_losses(
            self._keeper.stored.training, batches, peers
        )
        self._keeper.update(training=training)
        self._loss = training.loss if batches and lost < 1 else None
        return lost

    def review(self, record: Record, alerts: list[Alert], at: Position) -> list[Alert]:
        """Record the alerts, with those of the wiring and with a diagnosis, and return them."""
        shared, plan, diagnosis = self._shared, self._planner.plan, record.diagnosis
        if not at.is_evaluation:
            ongoing = problems_among(open_alerts([*record.open_alerts(self._rules), *alerts]))
            given = record, plan.keys.logged[0], at, shared.retracer.compared
            record, faults = shared.wiring.on_check(*given, has_a_problem=bool(ongoing))
            alerts, diagnosis = shared.diagnoser.review(
                [*faults, *alerts], plan, self._planner.sets, record, shared.wiring.evidence
            )
        alerts = [judging.with_set_name(each, plan) for each in alerts]
        record.add(alerts=alerts)
        self._keeper.put(replace(record, diagnosis=diagnosis))
        return alerts

    def measure(
        self,
        at: Position,
        embedded: Mapping[str, SetResult],
        has_stalled: Callable[[], bool] | None,
    ) -> CheckResult:
        shared, keeper, planner = self._shared, self._keeper, self._planner
        runner, console, lost_steps = shared.runner, shared.console, 0.0
        planner.note_agreement(embedded[FIRST])
        if not at.is_evaluation:
            lost_steps = self.note_losses()
            keeper.note_verified(at)
        plan, outputs = planner.plan, self.training_outputs
        result = measuring.measure_check(at, embedded, plan, runner, console, outputs)
        if self._first_step.phase is Phase.TRACING:
            result = measuring.with_earlier_layers(result, keeper.stored.latest())
        is_non_finite = any(r.metrics.get("non_finite_rows") for r in result.reports.values())
        if is_non_finite and has_stalled and runner.peers.all_of(has_stalled()):
            lost_steps = 1.0
        probe = Probe(plan, runner, planner.sets, console)
        facts = shared.wiring.needs, shared.wiring.updates
        reports = self._evidence.added_to(result.reports, at, keeper.stored, probe, *facts)
        result = measuring.with_lost_steps(replace(result, reports=reports), lost_steps)
        return result if at.is_evaluation else measuring.with_loss(result, self._loss)

    def judge(self, result: CheckResult) -> CheckResult:
        shared, keeper = self._shared, self._keeper
        self._first_step.publish_baseline()
        if self._was_loaded:
            keeper.put(keeper.stored.restarted())
            self._was_loaded = False
        record = keeper.current.before_adding(result.reports)
        record.add(result.reports)
        # Rank 0 alone judges, so that a rule with a bug cannot make the ranks disagree.
        judged = [key for key in self._planner.plan.keys.judged if key in result.reports]
        judge = partial(judging.new_alerts, record, judged, self._rules, shared.console)
        alerts = self.review(record, shared.runner.peers.from_rank_zero(judge), result.at)
        keeper.update(stop_deferred=False)
        return replace(result, alerts=alerts, scalars=self._scalars_of(result.reports))

    def _scalars_of(self, reports: Mapping[str, Report]) -> dict[str, float]:
        record = self._keeper.current
        critical = {a.layer for a in record.open_alerts(self._rules) if a.severity == "critical"}
        scalars = scalars_of(reports, critical)
        if self._shared.recoverer:
            scalars[f"{self._planner.plan.keys.logged[0]}/rollbacks"] = len(record.recoveries)
        return scalars
