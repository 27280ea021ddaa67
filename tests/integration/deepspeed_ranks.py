"""A loop under DeepSpeed, which test_large_runs.py runs on two CPU ranks."""

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from tests.models import X, head, rows
from uniformity_monitor import RepresentationMonitor


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.projector = nn.Sequential(nn.Linear(16, 24), nn.Tanh()), head()

    def forward(self, x):
        return self.projector(self.backbone(x))


def run(stage, watched):
    model = Net()
    zero = {
        "stage": stage,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 10_000,
        "allgather_bucket_size": 10_000,
    }
    config = {"train_micro_batch_size_per_gpu": 16, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.Adam(model.parameters(), 1e-2), config=config
    )
    monitor = watched and RepresentationMonitor(engine, held_out=X, strict=True)
    losses = []
    for batch in rows(96, dist.get_rank()).split(16):
        loss = (engine(batch) - batch[:, :12]).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        reports = watched and len(losses) % 2 == 0 and monitor.check()
    with torch.no_grad():
        return {
            "losses": losses,
            "reports": reports,
            "z": engine(X),
            "verified": watched and monitor.verified,
        }


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    results = {
        (stage, watched): run(stage, watched) for stage in (2, 3) for watched in (True, False)
    }
    torch.save(results, f"rank{dist.get_rank()}.pt")
