"""Keep the current Plan and its sets, and decide what becomes of an error in making one."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from uniformity_monitor._core.console import Console
from uniformity_monitor._core.errors import SetupError, without_frames
from uniformity_monitor._core.message import Message, sentences
from uniformity_monitor._core.position import RunLength
from uniformity_monitor._embed.plan import FIRST, Plan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._locate.description import describe_plan
from uniformity_monitor._locate.planning import make_plan, unrouted_plan, while_awaiting_a_step
from uniformity_monitor._locate.remedies import with_remedies
from uniformity_monitor._locate.revision import Revision, revise_plan, with_unsteady_steps
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._session.blame import is_users_mistake
from uniformity_monitor._session.readiness import prepare_device, why_no_room
from uniformity_monitor._sets.eval_set import EvalSet, SetResult, Sets, as_sets


class Planner:
    """Every rank makes the same calls. `guess` and `settle` return whether the plan is usable.

    A mistake in the user's arguments is raised until `stop_raising`. After any other error
    there is a warning, and each check is lost until a new plan succeeds.
    """

    def __init__(self, plan: Plan, runner: Runner, console: Console) -> None:
        self.plan = plan
        self.sets: Sets = {}
        self.may_raise = True
        self._runner, self._console = runner, console
        self._batches_per_check = math.inf
        self._has_guessed = False
        self._announced: Message | None = None

    def stop_raising(self) -> None:
        """Raise nothing from now on, since that would cost the user some training."""
        self.may_raise = False

    def expect(self, length: RunLength) -> None:
        """Take note of the run's length, from which the cost of checks is estimated."""
        self._batches_per_check = length.batches_per_check

    def use_sets(self, choose: Callable[[Runner], Sequence[EvalSet]], *, plan_now: bool) -> None:
        with self._setting_up():
            sets = as_sets(choose(self._runner))
            self.close()
            self.sets, self._has_guessed = sets, False
            self._runner.limit.reset(sets[FIRST].evaluated_rows)
            self._use(unrouted_plan(self.plan, self._runner, sets))
            if plan_now:
                self._replan()
                self._raise_if(None if sets[FIRST].is_passive else self.plan.missing_route)
                self.announce()

    def guess(self) -> bool:
        """Make a plan from names while a training step is awaited, once for each choice of sets."""
        if self._has_guessed:
            return False
        self._has_guessed = True
        with self._setting_up():
            plan = make_plan(self.plan, self._runner, self.sets, self._console)
            plan, error = while_awaiting_a_step(plan, self._runner)
            self._use(plan)
            self._raise_if(error)
            if not self.plan.unrouted:
                self._prepare_device()
                return True
        return False

    def settle(self, trace: Trace | None) -> bool:
        """Make the plan that checks will use, from the trace or from names, but print nothing."""
        with self._setting_up(trace):
            self._replan(trace)
            self._require_routes(trace)
            self._prepare_device()
            return True
        return False

    def announce(self, wiring: str = "") -> None:
        """Print the start-up message, with the words on the `wiring` and the notes so far."""
        notes = [("Wiring", wiring), *(("Note", each) for each in self._console.take_notes())]
        plan = self.plan
        is_usable = self.sets and (plan.routed or self.sets[FIRST].is_passive)
        start = (
            describe_plan(plan, self._runner, self.sets, self._batches_per_check)
            if is_usable
            else None
        )
        if start and start != self._announced:
            self._console.say(str(replace(start, lines=[*start.lines, *notes])))
        else:
            self._console.say(sentences(*(text for _, text in notes)))
        self._announced = start or self._announced

    def announce_if_silent(self) -> None:
        """Print the start-up message now, since no training step has come before it was needed."""
        if self._announced is None:
            self.announce()

    def retry(self) -> None:
        """Make the plan again if it failed, since the cause may have passed."""
        if self.plan.error and self.sets:
            with self._setting_up():
                self._replan()
                self._require_routes()
                self._prepare_device()

    def revise(self, trace: Trace, *, is_alike: bool) -> bool:
        """Follow a later training step, and return whether training may go on changing."""
        given = self.plan, self._runner, self.sets, self._console, trace
        return self._adopt(revise_plan(*given, is_alike=is_alike))

    def note_unsteady_steps(self) -> None:
        self._adopt(with_unsteady_steps(self.plan, self._runner))

    def require_routes(self) -> None:
        """Object to a layer that has no route, and that the user's own loop has not run."""
        if self.sets and not self.plan.error:
            with self._setting_up():
                self._require_routes()

    def note_agreement(self, first: SetResult) -> None:
        if first.agreement is not None:
            self.plan = replace(self.plan, agreement=first.agreement)

    def close(self) -> None:
        for each in self.sets.values():
            each.close()

    def _replan(self, trace: Trace | None = None) -> None:
        plan = make_plan(self.plan, self._runner, self.sets, self._console, trace)
        self._use(self._that_fits(plan))
        self._raise_if(self.plan.fatal_error, trace)

    def _adopt(self, revision: Revision) -> bool:
        plan = self._that_fits(revision.plan)
        if plan is not self.plan:
            plan.keys.require_distinct()
            self._use(plan)
        self._console.say_once(revision.topic, revision.message)
        return revision.may_change_again

    def _that_fits(self, plan: Plan) -> Plan:
        """Leave out the further layers if a check has no room for them."""
        first, runtime = self.sets[FIRST], self._runner.runtime
        if not plan.further:
            return plan
        is_full = runtime.peers.from_rank_zero(lambda: bool(why_no_room(plan, first, runtime)))
        return plan.without_further_layers() if is_full else plan

    def _use(self, plan: Plan) -> None:
        for key in self.sets.keys() - plan.sets.keys():
            self.sets[key].close()
        self.plan, self.sets = plan, {key: self.sets[key] for key in self.sets if key in plan.sets}
        for key, each in self.sets.items():
            each.on_new_plan(plan, plan.embedder(self._runner, key))

    def _require_routes(self, trace: Trace | None = None) -> None:
        is_supplied = self.sets[FIRST].has_seen_every_layer()
        self._raise_if(None if is_supplied else self.plan.missing_route, trace)

    def _raise_if(self, error: Exception | None, trace: Trace | None = None) -> None:
        if isinstance(error, SetupError):
            raise with_remedies(error, self._runner, self.sets[FIRST], trace) from error.__cause__
        if error:
            raise error

    @contextmanager
    def _setting_up(self, trace: Trace | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            plan = self.plan
            if plan.settings.strict or self._is_to_be_raised(error, trace):
                raise
            # A layer without a route may still be read from the user's loop.
            if not (plan.unrouted and isinstance(error, type(plan.unrouted))):
                self._use(plan.failed(without_frames(error)))
            self._console.warn(
                "Setting up",
                f"Nothing can be measured, and training goes on. {type(error).__name__}: {error}\n"
                "Set strict=True to raise instead.",
            )

    def _is_to_be_raised(self, error: Exception, trace: Trace | None) -> bool:
        """A SetupError is raised on every rank, so the ranks can agree on whose mistake it is."""
        if not (isinstance(error, SetupError) and self.may_raise):
            return False
        runner, first = self._runner, self.sets.get(FIRST)
        return any(
            runner.peers.all_gather(
                partial(is_users_mistake, error, self.plan, runner, first, trace)
            )
        )

    def _prepare_device(self) -> None:
        plan, first, runtime = self.plan, self.sets[FIRST], self._runner.runtime
        plan.keys.require_distinct()
        if error := runtime.peers.from_rank_zero(lambda: why_no_room(plan, first, runtime)):
            raise error
        with self._console.contained("A check"):
            self._console.say_once("memory", prepare_device(plan, first, runtime))
