"""Batches that are TensorDicts, which the model takes whole."""

import tensordict
from torch.nn import functional as F

from tests.embed.test_batch_classes import Classifier, assert_measured, loader_of
from tests.models import trainer_with
from uniformity_monitor import UniformityMonitor


class ByKey(Classifier):
    def forward(self, batch):
        return self.last(self.trunk(2 * batch["x"].view(*batch.batch_size, 16)))

    def training_step(self, batch):
        return F.cross_entropy(self(batch), batch["y"])


def table(x, y):
    return tensordict.TensorDict(x=x, y=y, batch_size=[len(x)])


def test_the_model_is_given_a_tensordict_of_the_held_out_batchs_size():
    model, monitor = ByKey(), UniformityMonitor(held_out=loader_of(table, 32), strict=True)
    trainer_with(monitor, max_epochs=1).fit(model, loader_of(table, 24))
    assert_measured(monitor, model)
