"""The log holds only the hyperparameters that the user's own loggers get."""

from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger

from tests.models import Model, X, train_loader, trainer_with
from uniformity_monitor import UniformityMonitor
from uniformity_monitor._record.log import read_log


class WithToken(Model):
    def __init__(self, token="secret", width=12, **options):
        super().__init__()
        self.save_hyperparameters({"token": token, "width": width}, **options)
        self.hparams.later = "secret"


@pytest.mark.parametrize(
    ("options", "has_a_logger", "expected"),
    [
        ({}, True, {"token": "secret", "width": "12"}),
        ({"logger": False}, True, {}),
        ({}, False, {}),
    ],
)
def test_what_is_written(options, has_a_logger, expected):
    monitor, logger = UniformityMonitor(held_out=X, jsonl="log.jsonl"), CSVLogger("logs")
    trainer_with(monitor, logger=has_a_logger and logger).fit(WithToken(**options), train_loader())
    assert read_log(Path("log.jsonl")).hyperparameters == expected
