"""What a user reads from a monitor, whichever the front end."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.extras import require_extra
from uniformity_monitor._core.metric_table import is_joint
from uniformity_monitor._session.record import Record
from uniformity_monitor._session.settings import Settings
from uniformity_monitor._torch._compat import unwrapped
from uniformity_monitor._torch.sharding import is_sharded
from uniformity_monitor.report import Alert, Report
from uniformity_monitor.rules._status import Status
from uniformity_monitor.rules._verdict import Grounds, of_the_fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Findings:
    """The attributes that all monitors share."""

    _record: Record
    _settings: Settings
    _load_weights: Callable[[nn.Module, str], None]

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
        status = grounds_of(self).verdict(record.stop_reason).status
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
    def verified(self) -> dict[str, bool | None]:
        """For each layer, whether the monitor's pass matches a real training step.

        It is None where the two could not be compared, or have not been yet.
        """
        return self._current_record().verified or dict.fromkeys(self._settings.layers)

    @property
    def healthy_checkpoint(self) -> str | None:
        """The path of this run's healthy checkpoint, or None while there is no such file."""
        kept = self._current_record().kept
        return kept.path if kept and kept.is_intact() else None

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
        """The history as a pandas DataFrame: a row for each layer and check, and its metrics."""
        require_extra("pandas", "pandas", "to_dataframe()")
        import pandas

        columns = ["layer", "epoch", "step", "n_samples", "dim"]
        rows = [
            {"layer": layer, **{name: getattr(r, name) for name in columns[1:]}, **r.metrics}
            for layer, reports in self.history.items()
            for r in reports
        ]
        table = pandas.DataFrame(rows, columns=None if rows else columns)
        return table.astype({"epoch": "Int64", "step": "Int64"})

    def plot(self) -> "Figure":
        """The history as a matplotlib Figure: quality, effective rank, uniformity and spectrum.

        Raises:
            ValueError: There has been no check yet.
        """
        from uniformity_monitor._plots import comparison_figure

        if not self.history:
            raise ValueError("There is nothing to plot before the first check.")
        # A pair has no spectrum, and its retrieval is its first tower's.
        layers = {k: of_the_fit(v) for k, v in self.history.items() if not is_joint(v[-1])}
        return comparison_figure(layers, self.baseline)

    def state_dict(self) -> dict[str, Any]:
        """The history and alerts, for a checkpoint."""
        return self._current_record().state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a checkpoint."""
        self._record.load(state_dict)

    def _current_record(self) -> Record:
        return self._record


def _why_there_is_no_checkpoint(record: Record) -> str:
    if record.kept:
        return f"{record.kept.path} has been removed, or replaced by a resumed run."
    if record.healthy_checkpoint:
        return (
            "The healthy checkpoint of the run that was resumed is not in this run's folder, and "
            "no later one has been saved."
        )
    return (
        "There is no healthy checkpoint. Set keep_healthy_checkpoint=True before the run. If it "
        "was set, no weights were healthy or the file could not be written."
    )


def grounds_of(monitor: Findings) -> Grounds:
    return monitor._current_record().grounds(monitor._settings.rules)
