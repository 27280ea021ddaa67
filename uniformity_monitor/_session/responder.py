"""Act on a check: keep healthy weights, and stop a collapsed run or roll it back."""

from dataclasses import replace

from uniformity_monitor._core.metric_table import RESTORED
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._core.position import Position
from uniformity_monitor._recovery.changes import Trouble
from uniformity_monitor._session import judging
from uniformity_monitor._session.checker import Checker
from uniformity_monitor._session.checkpointer import SAVING
from uniformity_monitor._session.components import Components
from uniformity_monitor._session.recoverer import Recoverer, Rollback
from uniformity_monitor._session.result import CheckResult, Response
from uniformity_monitor._session.stop_messages import with_refusal
from uniformity_monitor._session.stopper import Stop, Stopper, non_finite_alerts
from uniformity_monitor._wiring.fault import by_cause


class Responder:
    """Call each method on every rank."""

    def __init__(self, shared: Components, checker: Checker, stopper: Stopper) -> None:
        self._shared, self._keeper, self._planner = shared, shared.keeper, shared.planner
        self._checker, self._stopper = checker, stopper
        self._has_refused = False
        """Whether a rollback has been refused, and no check has been healthy since."""

    def on_train_start(self) -> None:
        self._stopper.on_train_start()

    def on_check(self, result: CheckResult) -> None:
        """Make a save and a copy of the weights due, if the check found them healthy."""
        shared, keeper, plan = self._shared, self._keeper, self._planner.plan
        if result.traceback is None:
            self._stopper.on_check()
        keeps = shared.checkpointer.saves or shared.recoverer
        if result.reports and keeps and not result.at.is_evaluation:
            healthy = result.at if judging.is_healthy(keeper.current, plan) else None
            reports = {key: result.reports[key] for key in plan.keys.required(result.reports)}
            shared.checkpointer.schedule(healthy, reports, keeper.stored)
            if shared.recoverer:
                shared.recoverer.on_check(
                    result.at, reports, keeper.stored, is_healthy=bool(healthy)
                )
                self._has_refused &= healthy is None

    def save_if_healthy(self, step: int | None) -> None:
        keeper, before, checkpointer = self._keeper, self._keeper.stored, self._shared.checkpointer
        with self._shared.console.contained(SAVING):
            if claimed := checkpointer.claim(before, step):
                # A framework asks for the monitor's state as it writes the checkpoint.
                keeper.put(claimed)
                try:
                    keeper.put(replace(claimed, saved=checkpointer.write(keeper.current)))
                except Exception:
                    keeper.put(before)
                    raise

    def are_weights_non_finite(self) -> bool:
        return bool(self._stopper.non_finite_weights(self._shared.runner.peers))

    def during_training(self, at: Position, *, may_stop: bool, is_last: bool) -> Response:
        keeper, plan, peers = self._keeper, self._planner.plan, self._shared.runner.peers
        recovers = self._shared.recoverer is not None and not keeper.stored.stop_reason
        if not (may_stop or (recovers and not self._has_refused)):
            return Response()
        found = self._stopper.non_finite_weights(peers) if recovers else ""
        if found:
            self._diagnose_non_finite(found, at)
            stop: Stop | None = self._stopper.for_non_finite(found, keeper.current, plan, at)
        else:
            stop = self._stopper.during_training(keeper.current, plan, self._planner.sets)
        if recovers:
            outcome = self._recover(stop, at, peers, is_non_finite=bool(found), is_last=is_last)
            return self._carry_out(outcome, at, may_stop=may_stop)
        return self._carry_out(stop, at, may_stop=may_stop)

    def at_the_end(self, at: Position, *, may_recover: bool, alone: bool) -> Response:
        runner = self._shared.runner
        is_sharded = runner.runtime.is_sharded
        if alone and is_sharded:
            return Response()
        peers = runner.peers if not alone and (is_sharded or self._shared.recoverer) else Peers()
        found = self._stopper.non_finite_weights(peers)
        record, plan = self._keeper.stored, self._planner.plan
        stop = self._stopper.at_the_end(found, record, plan, at) if found else None
        if may_recover:
            outcome = self._recover(stop, at, peers, is_non_finite=bool(found), is_last=True)
            return self._carry_out(outcome, at, may_stop=True)
        return self._carry_out(stop, at, may_stop=True)

    def _carry_out(
        self, outcome: Stop | CheckResult | None, at: Position, *, may_stop: bool
    ) -> Response:
        if not isinstance(outcome, Stop):
            return Response(restored=outcome)
        if may_stop:
            keeper, reason = self._keeper, str(outcome.message)
            keeper.add_alerts(outcome.alerts)
            keeper.update(
                stop_reason=reason, diagnosis=outcome.diagnosis, ran_to_end=outcome.ran_to_end
            )
            self._shared.logger.write_stop(outcome.message, keeper.current, at)
            self._shared.checkpointer.write_stop_reason(keeper.stored.saved, reason)
        return Response(stops=may_stop)

    def _diagnose_non_finite(self, found: str, at: Position) -> None:
        """Raise the alerts and find the cause now, since the next check may be hours away."""
        keeper, checker = self._keeper, self._checker
        if checker.is_new(at):
            checker.note_losses()
        new = non_finite_alerts(keeper.stored.alerts, self._planner.plan, found, at)
        alerts = checker.review(keeper.current, new, at)
        self._shared.logger.write_alerts(alerts, keeper.current, at)

    def _recover(
        self, stop: Stop | None, at: Position, peers: Peers, *, is_non_finite: bool, is_last: bool
    ) -> Stop | CheckResult | None:
        """Roll back if there is reason to. Return the restored check, or the stop that stands."""
        shared, keeper, recoverer = self._shared, self._keeper, self._shared.recoverer
        alert = stop.alert if stop else None
        if recoverer and alert is None:
            find = judging.bad_check if is_last else judging.warning_about_the_rate
            alert = find(keeper.current, self._planner.plan)
        if recoverer is None or alert is None:
            return stop
        diagnosis = stop.diagnosis if stop else keeper.stored.diagnosis
        if stop and stop.ran_to_end:
            # It is of an earlier episode.
            diagnosis = None
        wrong = by_cause(shared.wiring.evidence.faults)
        training = keeper.stored.training
        trouble = Trouble(diagnosis, training, stop is not None, is_non_finite, is_last, wrong)
        outcome: Rollback | str = "it has failed"
        with shared.console.contained("A rollback"):
            proposed = recoverer.propose(alert, trouble, keeper.current, at, peers)
            if isinstance(proposed, Rollback):
                recoverer.roll_back(proposed, trouble, peers)
            outcome = proposed
        if isinstance(outcome, str):
            self._has_refused = stop is not None
            return stop and replace(stop, message=with_refusal(stop.message, outcome))
        if stop:
            keeper.update(diagnosis=stop.diagnosis)
            keeper.add_alerts(stop.alerts)
        return self._record_rollback(outcome, recoverer, at)

    def _record_rollback(
        self, rollback: Rollback, recoverer: Recoverer, at: Position
    ) -> CheckResult:
        shared, keeper, before = self._shared, self._keeper, self._keeper.current
        recovery, change, training = rollback.recovery, rollback.change, rollback.target.training
        # The settings so far say nothing of those to come, if they have been lowered.
        training = replace(training, rate=None) if change.rate_limit else training
        training = replace(training, decay=None) if change.weight_decay is not None else training
        ended = judging.ended_by(recovery, before)
        record = keeper.stored.rolled_back(recovery, self._planner.plan.keys.logged)
        record.add(alerts=ended)
        keeper.put(replace(record, training=training))
        shared.limits.impose(recoverer.optimisers, change.rate_limit, record)
        shared.diagnoser.on_rollback()
        reports = {key: r for key, r in record.latest().items() if RESTORED in r.reference}
        restored = self._checker.repeat(at, reports, ended)
        shared.logger.write_recovery(before, keeper.current, restored)
        # The checkpoint is written again, so that a run which resumes from it knows of this.
        shared.checkpointer.schedule(at if rollback.target.is_healthy else None, {}, keeper.stored)
        return restored
