"""One quick run on two processes. test_distributed.py has the many slow ones."""

import pytest
import torch

from tests.diagnose import faults
from tests.launch import on_two_ranks
from uniformity_monitor import UniformityMonitor


@pytest.mark.slow
def test_both_ranks_stop_together_with_one_diagnosis(tmp_path):
    on_two_ranks(__name__, tmp_path, timeout=240)
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert first == second
    monitor = UniformityMonitor()
    monitor.load_state_dict(first)
    assert monitor.history["projector"][-1].n_samples == 256
    assert monitor.stop_reason.startswith("Stopped at epoch 8 (step 36)")
    assert "Why:   100% of the units" in monitor.stop_reason
    assert torch.load("healthy.ckpt")["epoch"] == faults.EPOCH - 1


if __name__ == "__main__":
    on_two = {"devices": 2, "strategy": "ddp"}
    own, trainer = faults.fit(faults.Faulty("dead"), trainer=on_two, keep_healthy_checkpoint=True)
    torch.save(own.state_dict(), f"rank{trainer.global_rank}.pt")
