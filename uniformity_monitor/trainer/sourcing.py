"""Choose where a Trainer's embeddings come from, and make the start-up check."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.parameter import is_lazy

from uniformity_monitor.console import Faults
from uniformity_monitor.errors import SetupError
from uniformity_monitor.probe import Probe
from uniformity_monitor.trainer.environment import evaluation_loader
from uniformity_monitor.trainer.feeds import EvaluationFeed, Feed, HeldOutFeed, TrainingFeed


class Sourcing:
    """Holds the current feed. A mistake raises until the first training batch, and never later."""

    def __init__(
        self,
        trainer: Any,
        probe: Probe,
        faults: Faults,
        chosen: Callable[[Feed], None],
        by_step: bool,
    ) -> None:
        self.feed: Feed | None = None
        self.started = False
        self._trainer = trainer
        self._probe = probe
        self._faults = faults
        self._chosen = chosen
        self._by_step = by_step

    def start_fit(self, batch: Any) -> None:
        """`batch` is the first training batch, which `held_out=` makes unnecessary."""
        self.started = True
        if self.feed is not None:
            return
        loader, n_batches = evaluation_loader(self._trainer)
        if self._probe.settings.held_out is not None:
            self._use(self._held_out_feed())
        elif self._by_step and _is_usable(loader, n_batches):
            self._use(HeldOutFeed(self._probe, loader, "the validation loader"))
        elif not self._awaits_validation():
            self._use(TrainingFeed(self._probe, batch))
        elif loader is None:
            # Lightning has not built the validation loader yet, so try a training batch.
            TrainingFeed(self._probe, batch)
        elif (feed := self._evaluation_feed()).unreachable:
            raise feed.unreachable
        else:
            self._use(feed)

    def start_evaluation_alone(self) -> None:
        given = self._probe.settings.held_out is not None
        self._use(self._held_out_feed() if given else self._evaluation_feed())

    def start_validation(self) -> None:
        """Take up the validation loader when it first appears, and whenever it is reloaded."""
        if not self._awaits_validation() or isinstance(self.feed, TrainingFeed):
            return
        if getattr(self.feed, "loader", None) is evaluation_loader(self._trainer)[0]:
            return
        if self.started:
            with self._faults.contained("Reading the validation loader"):
                self._use(self._evaluation_feed())
        elif not self.has_lazy_tensors():
            self._use(self._evaluation_feed())

    def has_lazy_tensors(self) -> bool:
        """Running such a model first would initialise it from the monitor's random stream."""
        model = self._probe.model
        return any(map(is_lazy, [*model.parameters(), *model.buffers()]))

    def _held_out_feed(self) -> Feed:
        return HeldOutFeed(self._probe, self._probe.settings.held_out, "held_out=")

    def _evaluation_feed(self) -> EvaluationFeed:
        what = "the test loader" if self._trainer.testing else "the validation loader"
        loader, n_batches = evaluation_loader(self._trainer)
        if isinstance(loader, Iterator):
            raise SetupError(f"The monitor would use up {what}, an iterator. Set held_out=.")
        return EvaluationFeed(self._probe, loader, n_batches, what)

    def _awaits_validation(self) -> bool:
        if self._probe.settings.held_out is not None or self._by_step:
            return False
        loader, n_batches = evaluation_loader(self._trainer)
        usable = loader is None or _is_usable(loader, n_batches)
        return bool(self._trainer.enable_validation) and usable

    def _use(self, feed: Feed) -> None:
        earlier, self.feed = self.feed, feed
        if earlier is None or earlier.description != feed.description:
            self._chosen(feed)


def _is_usable(loader: Any, n_batches: float) -> bool:
    """Whether a validation loader has batches, and can be read without using it up."""
    return loader is not None and n_batches > 0 and not isinstance(loader, Iterator)
