"""What the tests of other libraries' models share."""

from contextlib import nullcontext

import lightning.pytorch as L
import torch

from benchmarks.gpu.strict import StrictDevice
from tests.models import trainer_with
from tests.naive import assert_matches
from uniformity_monitor import RepresentationMonitor, UniformityMonitor


class Stepping(L.LightningModule):
    """The given modules, trained by `step(model, batch)`."""

    def __init__(self, step, **modules):
        super().__init__()
        self.step = step
        for name, module in modules.items():
            setattr(self, name, module)

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 1e-3)


def contrast(a, b):
    a, b = (torch.nn.functional.normalize(z) for z in (a, b))
    return torch.nn.functional.cross_entropy(a @ b.T / 0.2, torch.arange(len(a)))


def fitted(make, batches, **options):
    """The model and its monitor, after a fit that keeps a GPU's rules and changes no weight."""
    monitor, weights = UniformityMonitor(**{"held_out": batches, "strict": True} | options), []
    for monitors in ([], [monitor]):
        L.seed_everything(0, verbose=False)
        model = make()
        loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda b: b)
        with StrictDevice().enforced() if monitors else nullcontext():
            trainer_with(*monitors, max_epochs=1).fit(model, loader)
        weights.append({k: v for k, v in model.state_dict().items() if torch.is_tensor(v)})
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    return model.eval(), monitor


def looped(make, loss, batches, **options):
    """The same, in a plain loop with `loss(model, batch)`."""

    def train(watch):
        L.seed_everything(0, verbose=False)
        model = make()
        optimiser, monitor = torch.optim.Adam(model.parameters(), 1e-3), watch(model)
        for batch in batches:
            optimiser.zero_grad()
            loss(model, batch).backward()
            optimiser.step()
        return model, monitor

    alone, _ = train(lambda model: None)
    with StrictDevice().enforced():
        model, monitor = train(
            lambda m: RepresentationMonitor(m, held_out=batches, strict=True, **options)
        )
        with monitor:
            monitor.check(0)
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)
    return model.eval(), monitor


@torch.no_grad()
def assert_verified(monitor, embed, batches):
    name, reports = next(iter(monitor.history.items()))
    z = torch.cat([embed(batch) for batch in batches])
    # A new MobileNet gives one embedding for every input in eval mode, which proves no route.
    are_alike = (z - z[0]).norm(dim=1).median() <= 0.1 * z[0].norm()
    assert set(monitor.verified.values()) <= ({True, None} if are_alike else {True}), name
    of_one_view = {k: v for k, v in reports[-1].metrics.items() if k != "alignment"}
    assert_matches(of_one_view, z, tolerance=1e-4, relative=1e-4)
