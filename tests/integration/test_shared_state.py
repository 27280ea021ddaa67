"""Libraries' own loaders and containers, in runs that are compared bit for bit."""

import pytest
from accelerate import Accelerator
from omegaconf import OmegaConf
from timm.data.loader import MultiEpochsDataLoader

from tests.embed import test_model_state as states
from tests.embed import test_shared_iterators as iterators
from tests.embed.runs import outcome_of, reports_of, seed_all
from tests.models import Model, held_out
from uniformity_monitor import RepresentationMonitor, UniformityMonitor


@pytest.mark.parametrize("options", [{}, iterators.FORKED], ids=["alone", "workers"])
@pytest.mark.parametrize("is_held_out", [False, True])
def test_timms_multi_epochs_loader(is_held_out, options):
    def make_loader():
        return iterators.shuffled(MultiEpochsDataLoader, **options)

    def make_monitor(loader):
        return UniformityMonitor(held_out=loader if is_held_out else None, strict=True)

    outcome, _, monitor = iterators.fitted(make_loader, make_monitor)
    assert outcome == iterators.fitted(make_loader)[0]
    assert [report.n_samples for report in monitor.baseline.values()] == [90, 90]


def test_a_loader_that_accelerate_has_prepared():
    def trained(*, monitored):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=4), Model()
        seed_all()
        model, optimizer, loader = accelerator.prepare(
            model, model.configure_optimizers(), iterators.shuffled()
        )
        options = {"held_out": loader, "max_samples": 30, "strict": True}
        monitor = monitored and RepresentationMonitor(model, **options)
        for _ in range(2):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model.loss(batch))
                    optimizer.step()
                    optimizer.zero_grad()
                assert not monitor or monitor.check()
        return outcome_of(model)

    assert trained(monitored=True) == trained(monitored=False)


def test_an_omegaconf_that_the_forward_pass_writes_to():
    def advance(config):
        config.schedule.calls += 1
        config.seen.append(1)
        return config.schedule.calls + 2 * len(config.seen)

    def make():
        return states.Shifted(OmegaConf.create({"schedule": {"calls": 0}, "seen": []}), advance)

    monitor = UniformityMonitor(held_out=held_out(), forward=lambda m, x: m(x), strict=True)
    assert states.fitted(make, monitor) == states.fitted(make)
    assert len(reports_of(monitor)) == 2
