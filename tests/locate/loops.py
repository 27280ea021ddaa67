"""One model and one loss, trained in each kind of loop with `held_out=` alone."""

import lightning.pytorch as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.models import trainer_with
from uniformity_monitor import RepresentationMonitor, UniformityMonitor


def in_lightning(parts, loss, train, held_out, *, rate=0.0, checks=1, **options):
    """The monitor, or None if there is no `held_out`."""

    class Module(L.LightningModule):
        def training_step(self, batch):
            return loss(self, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=rate)

    module = Module()
    for name, part in parts.named_children():
        setattr(module, name, part)
    monitors = [UniformityMonitor(held_out=held_out, strict=True, **options)] if held_out else []
    loader = DataLoader(train, batch_size=None, collate_fn=lambda batch: batch)
    trainer_with(*monitors, max_epochs=checks).fit(module.train(), loader)
    return next(iter(monitors), None)


def in_a_plain_loop(parts, loss, train, held_out, **options):
    with RepresentationMonitor(parts.train(), held_out=held_out, strict=True, **options) as monitor:
        loss(parts, train[0]).backward()
        monitor.check(0)
    return monitor


def in_a_transformers_trainer(parts, loss, train, held_out, **options):
    """The batches must be dicts."""
    import transformers

    from uniformity_monitor import TransformersMonitor

    class Model(nn.Module):
        def forward(self, **batch):
            return {"loss": loss(self, batch)}

    model = Model()
    for name, part in parts.named_children():
        setattr(model, name, part)
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        "out", max_steps=1, learning_rate=0, remove_unused_columns=False, **quiet
    )
    loader = DataLoader(held_out, batch_size=None)
    monitor = TransformersMonitor(held_out=loader, strict=True, **options)
    transformers.Trainer(
        model, arguments, lambda rows: rows[0], train_dataset=train, callbacks=[monitor]
    ).train()
    return monitor


def reciprocal_rank(queries, positives, *negatives):
    scores = F.normalize(queries) @ F.normalize(torch.cat([positives, *negatives])).T
    ranks = (scores >= scores.diagonal()[:, None]).sum(1)
    return float((1 / ranks).mean())


def alignment(a, b):
    return float((F.normalize(a) - F.normalize(b)).square().sum(1).mean())
