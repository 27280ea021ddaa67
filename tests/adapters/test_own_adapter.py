"""The smallest adapter, which docs/contributing.md points to. It drives a Session by its events."""

import torch

from tests.models import Collapsing, Model, assert_measured, held_out, train_loader
from uniformity_monitor._adapters.arguments import parse_settings
from uniformity_monitor._adapters.base import Adapter, MonitorBase
from uniformity_monitor._adapters.held_out import held_out_sets
from uniformity_monitor._adapters.plain import WeightsStore, load_weights, runtime_of
from uniformity_monitor._core.position import Position
from uniformity_monitor._session.session import Session
from uniformity_monitor._sets.eval_set import NextCheck
from uniformity_monitor._sinks.registry import Sinks


class LoopAdapter(Adapter):
    def on_train_start(self):
        self.session.use_sets(held_out_sets)
        self.session.on_train_start(Position(epoch=0, step=0))

    def on_batch_start(self, at, batch, optimiser, batches_left):
        self.session.on_batch_start(at, batch, [optimiser], NextCheck(batches_left))

    def on_backward(self):
        self.session.on_backward()

    def on_batch_end(self, at, loss):
        self.session.on_batch_end(at.step, loss)

    def on_epoch_end(self, at, log):
        if self.session.can_check(at) and (result := self.session.check(at)).reports:
            log(result.scalars)
            self.session.save_if_healthy(at.step)
            self.session.respond(at)

    def on_train_end(self, at):
        self.session.on_train_end(at)


class LoopMonitor(MonitorBase):
    """`_send` calls a method of the adapter, and keeps its errors from reaching the loop."""

    _load_weights = staticmethod(load_weights)

    def __init__(self, held_out, layers=None, stop_on_collapse=False, strict=False):
        # It reads the arguments that are fields of Settings, and has defaults for the others.
        super().__init__(parse_settings(locals()))

    def fit(self, model, loader, optimiser, epochs, log):
        self._start(lambda: self._new_adapter(model))
        self._send(LoopAdapter.on_train_start)
        at = Position(epoch=0, step=0)
        for epoch in range(epochs):
            for index, batch in enumerate(loader):
                self._send(LoopAdapter.on_batch_start, at, batch, optimiser, len(loader) - index)
                optimiser.zero_grad()
                loss = model.loss(batch)
                loss.backward()
                self._send(LoopAdapter.on_backward)
                optimiser.step()
                at = Position(epoch, at.step + 1, log_step=at.step + 1)
                self._send(LoopAdapter.on_batch_end, at, loss)
            self._send(LoopAdapter.on_epoch_end, at, log)
            if self.stop_reason:
                break
        self._send(LoopAdapter.on_train_end, at)
        self._finish()

    def _new_adapter(self, model):
        """`model` has no wrapper. A framework's autocast goes in `runtime.forward_context`."""
        runtime = runtime_of(model)
        store = WeightsStore(model, runtime.peers, "healthy.pt")
        session = Session(
            model,
            self._settings,
            runtime,
            self._record,
            store=store,
            sinks=Sinks(),
            keeps_healthy=True,
        )
        return LoopAdapter(session)


def test_it_verifies_measures_and_keeps_a_checkpoint():
    model, monitor = Model(), LoopMonitor(held_out=held_out(), strict=True)
    optimiser, logged = torch.optim.SGD(model.parameters(), 0.01), []
    monitor.fit(model, train_loader(), optimiser, epochs=2, log=logged.append)
    assert logged[-1]["projector/vne"] == monitor.history["projector"][-1].metrics["vne"]
    assert (
        monitor.verified
        == dict.fromkeys(monitor.baseline, True)
        == {"projector": True, "backbone": True}
    )
    assert [report.step for report in monitor.history["projector"]] == [4, 8]
    assert_measured(monitor.history["projector"][-1].metrics, model)
    monitor.restore(restored := Model())
    torch.testing.assert_close(restored.state_dict(), model.state_dict())


def test_it_stops_a_collapsed_run():
    model, monitor = Collapsing(), LoopMonitor(held_out(), stop_on_collapse=True, strict=True)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    monitor.fit(
        model, train_loader(), optimiser, 20, lambda _: model.projector[1].collapsed.fill_(1)
    )
    assert monitor.status == "collapsed"
    assert len(monitor.history["projector"]) == 4
