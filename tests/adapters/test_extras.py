"""Without an extra's packages, nothing else changes, and asking for it names the extra."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys
import torchmetrics  # It imports transformers if pip lists it, so it goes first.
parts = [name for name in sys.modules if name.startswith("transformers.")]
sys.modules.update(dict.fromkeys(["transformers", "wandb", *parts]))
import pytest, torch
from uniformity_monitor import *

with pytest.raises(ImportError, match=r"uniformity-monitor\\[transformers\\]"):
    TransformersMonitor()
model, batches = torch.nn.Linear(4, 4), [torch.randn(40, 4)]
with pytest.raises(ImportError, match=r"uniformity-monitor\\[wandb\\]"):
    RepresentationMonitor(model, held_out=batches, wandb=object())
print(RepresentationMonitor(model, held_out=batches).check()["projector"].n_samples)
"""


@pytest.mark.slow
def test_missing_extras():
    done = subprocess.run([sys.executable, "-c", PROGRAM], text=True, capture_output=True)
    assert done.stdout.endswith("40\n"), done.stderr
