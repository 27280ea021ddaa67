import logging
import os

import pytest
import torch
from hypothesis import settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _quiet_and_contained(tmp_path, monkeypatch):
    """Lightning writes to the working folder, and tests run side by side on few cores."""
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture
def no_fault_is_contained(recwarn):
    """For code that cannot be given `strict=True`, such as the manual's."""
    yield
    assert [str(each.message) for each in recwarn if "Set strict=True" in str(each.message)] == []


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def _one_painter():
    """Each fit would otherwise wait a second for a drawing process of its own."""
    from uniformity_monitor._sinks.painter import painter_of

    with painter_of(os.getpid()).session():
        yield
