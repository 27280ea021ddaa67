"""What the tests of other libraries' models share."""

import lightning.pytorch as L
import torch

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
    """The model and its monitor, after a fit that is bit-identical to one without a monitor."""
    monitor, weights = UniformityMonitor(**{"held_out": batches, "strict": True} | options), []
    for monitors in ([], [monitor]):
        L.seed_everything(0, verbose=False)
        model = make()
        loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda b: b)
        trainer_with(*monitors, max_epochs=1).fit(model, loader)
        weights.append({k: v for k, v in model.state_dict().items() if torch.is_tensor(v)})
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    return model.eval(), monitor


def looped(make, loss, batches, **options):
    """The same, in a plain loop with `loss(model, batch)`."""
    weights = []
    for is_watched in (False, True):
        L.seed_everything(0, verbose=False)
        model = make()
        optimiser = torch.optim.Adam(model.parameters(), 1e-3)
        if is_watched:
            monitor = RepresentationMonitor(model, held_out=batches, strict=True, **options)
        for batch in batches:
            optimiser.zero_grad()
            loss(model, batch).backward()
            optimiser.step()
        weights.append(model.state_dict())
    with monitor:
        monitor.check(0)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    return model.eval(), monitor


@torch.no_grad()
def assert_verified(monitor, embed, batches):
    ((name, reports),) = monitor.history.items()
    assert monitor.verified == {name: True}
    z = torch.cat([embed(batch) for batch in batches])
    of_one_view = {k: v for k, v in reports[-1].metrics.items() if k != "alignment"}
    assert_matches(of_one_view, z, tolerance=1e-4, relative=1e-4)
