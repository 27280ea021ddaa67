"""The base classes of all monitors and all adapters."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import nn

from uniformity_monitor._core.console import Console
from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._core.extras import require_extra
from uniformity_monitor._core.metric_table import is_joint, with_loss_as_a_metric
from uniformity_monitor._core.recovery import Recovery
from uniformity_monitor._embed.traced import TracedStep
from uniformity_monitor._record.record import Record
from uniformity_monitor._record.state import from_state, to_state
from uniformity_monitor._session.first_step import Phase
from uniformity_monitor._session.run_logger import Siblings
from uniformity_monitor._session.session import Session
from uniformity_monitor._session.step_limit import StepLimit
from uniformity_monitor._settings import Settings
from uniformity_monitor._text.explanation import explanation
from uniformity_monitor._torch._compat import unwrapped
from uniformity_monitor._torch.sharding import is_sharded
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._status import Status
from uniformity_monitor.rules._verdict import training_reports

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def refuse_recovery(why_not: str) -> None:
    """Raise if `why_not` describes a set-up that cannot be rolled back."""
    if why_not:
        raise SetupError(f"recover= does not serve {why_not}. Remove it.")


class Adapter:
    """Turns one framework's hooks into the events of a Session, for one fit or evaluation."""

    def __init__(self, session: Session) -> None:
        self.session, self._console = session, session.console
        self._until_closed = ExitStack()
        self._shows_the_limit = False

    def load(self, record: Record) -> None:
        self.session.load(record)

    def close(self) -> None:
        self._until_closed.close()
        self.session.close()

    def _show_the_limit(self, logging: Callable[[StepLimit], AbstractContextManager[None]]) -> None:
        """Once the learning rate has a limit, make the framework log the one that is in force."""
        if (limit := self.session.lr_limit) and not self._shows_the_limit:
            self._shows_the_limit = True
            self._until_closed.enter_context(logging(limit))


class MonitorBase:
    """The attributes that users read. It also starts and closes the adapter that fills them."""

    _load_weights: Callable[[nn.Module, str], None]
    """Loads a healthy checkpoint in the framework's format into a model."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._console = Console(strict=settings.strict)
        self._adapter: Adapter | None = None
        self._record = Record()
        """While there is an adapter, its session has the current record instead."""
        self._traced = TracedStep()
        """The latest fit's traced step, kept for a later evaluation. Checkpoints hold no routes."""

    @property
    def history(self) -> dict[str, list[Report]]:
        """Each layer's reports, oldest first."""
        return self._current_record().history

    @property
    def baseline(self) -> dict[str, Report]:
        """Each layer's report from before the first optimiser step. It is not in `history`."""
        return self._current_record().baseline

    @property
    def alerts(self) -> list[Alert]:
        """Every alert so far."""
        return self._current_record().alerts

    @property
    def status(self) -> Status:
        """The verdict so far: "healthy", "cannot_judge", "warning" or "collapsed"."""
        record = self._current_record()
        status = record.verdict_inputs(self._settings.rules).verdict(record.stop_reason).status
        return "cannot_judge" if status == "healthy" and not record.history else status

    @property
    def stop_reason(self) -> str | None:
        """Why the run was stopped, or a plain loop should stop; or None."""
        return self._current_record().stop_reason

    @property
    def diagnosis(self) -> Diagnosis | None:
        """Why and where the latest episode began, or None if there has been none."""
        return self._current_record().diagnosis

    @property
    def recoveries(self) -> list[Recovery]:
        """Each rollback that `recover=` has made: when, to which step, why, and what changed."""
        return list(self._current_record().recoveries)

    @property
    def verified(self) -> dict[str, bool | None]:
        """For each layer, whether the monitor's pass matches a real training step.

        It is None where the two could not be compared, or have not been yet.
        """
        return dict(self._current_record().verified) or dict.fromkeys(self._settings.layers)

    @property
    def healthy_checkpoint(self) -> str | None:
        """The path of this run's healthy checkpoint, or None while there is no such file."""
        kept = self._current_record().saved
        return kept.path if kept and kept.is_intact() else None

    def explain(self) -> str:
        """Return the status, what it rests on, and what must still happen before a stop."""
        record, settings = self._current_record(), self._settings
        inputs = record.verdict_inputs(settings.rules)
        verdict = inputs.verdict(record.stop_reason, ran_to_end=record.ran_to_end)
        stops = bool(settings.stop_on_collapse)
        return explanation(verdict, inputs, record.histories(), settings.rules, stops=stops)

    def restore(self, model: nn.Module) -> None:
        """Load the weights that the healthy checkpoint's check measured into the model.

        No code from the file is run.

        Raises:
            ValueError: This run has no healthy checkpoint, or the model is sharded.
        """
        path = self.healthy_checkpoint
        if path is None:
            raise ValueError(_why_there_is_no_checkpoint(self._current_record()))
        if is_sharded(model):
            raise ValueError(
                f"The model's weights are sharded. Resume from {path} with your Trainer, or "
                "give restore() a whole model."
            )
        self._load_weights(unwrapped(model), path)

    def to_dataframe(self) -> Any:
        """Return the history as a pandas DataFrame, with one row for each layer and check."""
        require_extra("pandas", "pandas", "to_dataframe()")
        import pandas

        columns = ["layer", "epoch", "step", "n_samples", "dim"]
        rows = [
            {"layer": layer, **{name: getattr(r, name) for name in columns[1:]}, **r.metrics}
            for layer, reports in self.history.items()
            for r in map(with_loss_as_a_metric, reports)
        ]
        table = pandas.DataFrame(rows, columns=None if rows else columns)
        return table.astype({"epoch": "Int64", "step": "Int64"})

    def plot(self) -> "Figure":
        """Return a matplotlib Figure of the rank, the quality, the loss and the spectrum.

        Raises:
            ValueError: There has been no check yet.
        """
        from uniformity_monitor._plots import comparison_figure

        if not self.history:
            raise ValueError("There is nothing to plot before the first check.")
        # A pair has no spectrum, and its retrieval is the same as its first tower's.
        layers = {k: training_reports(v) for k, v in self.history.items() if not is_joint(v[-1])}
        return comparison_figure(layers, self.baseline)

    def state_dict(self) -> dict[str, Any]:
        """Return the history and alerts, to be stored in a checkpoint."""
        return to_state(self._current_record())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the history and alerts from a checkpoint."""
        if self._adapter:
            self._adapter.load(from_state(state_dict))
        else:
            self._record = replace(from_state(state_dict), verified=self._record.verified)

    def _current_record(self) -> Record:
        return self._adapter.session.record if self._adapter else self._record

    def _current_trace(self) -> TracedStep:
        """A fit that has not reached its first step leaves the earlier fit's routes in place."""
        session = self._adapter.session if self._adapter else None
        return session.plan.traced if session and session.phase is Phase.WATCHING else self._traced

    def _state_for_a_copy(self) -> dict[str, Any]:
        """Return the attributes without the adapter, which holds the framework's objects."""
        current = {"_record": self._current_record(), "_traced": self._current_trace()}
        return {**vars(self), **current, "_adapter": None}

    def _siblings(self, monitors: Sequence["MonitorBase"]) -> Siblings:
        """Return this monitor's place among all the monitors of a run, which are in order."""
        earlier, own = monitors[: monitors.index(self)], self._settings.layers.keys()
        clashes = sum(bool(own & other._settings.layers.keys()) for other in earlier)
        return Siblings(
            suffix=f"_{clashes + 1}" if clashes else "",
            names={name for m in monitors for name in m._settings.layers},
            others=lambda: [
                (m._current_record(), m._settings.rules) for m in monitors if m is not self
            ],
            prints_verdict=monitors[-1] is self,
        )

    def _require_recoverable(self, why_not: str, monitors: Sequence["MonitorBase"]) -> None:
        """Raise if `recover=` is set for a run that cannot be rolled back."""
        if not self._settings.recover:
            return
        refuse_recovery(why_not)
        if any(each._settings.stop_on_collapse for each in monitors if each is not self):
            raise SetupError(
                "With recover=, no other monitor of the run may recover or stop it. Give this one "
                "all the layers and sets that may."
            )

    def _start(self, make_adapter: Callable[[], Adapter | None]) -> None:
        with self._console.contained("Starting the monitor", raises_setup_errors=True):
            self._adapter = make_adapter()

    def _send(self, event: Callable[..., None], *arguments: Any) -> None:
        """Call a method of the adapter, if there is one, so that no error reaches training."""
        if adapter := self._adapter:
            with adapter.session.guard():
                event(adapter, *arguments)

    def _finish(self) -> None:
        if adapter := self._adapter:
            self._record, self._traced = self._current_record(), self._current_trace()
            self._adapter = None
            with self._console.contained("Closing the monitor"):
                adapter.close()


def _why_there_is_no_checkpoint(record: Record) -> str:
    if record.saved:
        return f"{record.saved.path} has been removed, or replaced by a resumed run."
    if record.healthy_checkpoint:
        return (
            "The healthy checkpoint of the run that was resumed is not in this run's folder, and "
            "no later one has been saved."
        )
    return (
        "There is no healthy checkpoint. Set keep_healthy_checkpoint=True before the run. If it "
        "was set, no weights were healthy or the file could not be written."
    )
