"""Runs that break, which test_two_nodes.py starts on two nodes that share no folder."""

import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.diagnose import faults
from tests.models import loader_of, trainer_with
from tests.recovery.runs import WithATeacher, Witness, state_of
from tests.session.two_ranks import CpuFSDP
from uniformity_monitor import RepresentationMonitor, UniformityMonitor

TIMEOUT = timedelta(seconds=60)


class Breaking(faults.Faulty):
    def forward(self, batch, epoch):
        return self.loss(batch, epoch)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        """Only the second node gets the bad batch."""
        return super().on_after_batch_transfer(batch, 0) if dist.get_rank() else batch


class Sharded(Breaking):
    def configure_model(self):
        for part in (self.backbone, self.projector):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def training():
    return loader_of(*faults.training().dataset.tensors, batch_size=32)


def result_of(monitor, states):
    return {
        "recoveries": monitor.recoveries,
        "status": monitor.status,
        "history": monitor.history["projector"],
        "states": states,
    }


def fit(model, strategy, epochs=12, path=None, recover=True):
    monitor = UniformityMonitor(
        held_out=faults.held_out(), recover=recover, keep_healthy_checkpoint=True, strict=True
    )
    witness = Witness()
    options = {"devices": 1, "num_nodes": 2, "strategy": strategy, "max_epochs": epochs}
    trainer = trainer_with(monitor, witness, **options)
    trainer.fit(model, training(), ckpt_path=path)
    witness.states[trainer.global_step] = state_of(model, *trainer.optimizers)
    if not recover:
        # As a job's owner would, give each node a copy of the checkpoint to resume from.
        torch.save(trainer._checkpoint_connector.dump_checkpoint(), "last.ckpt")
    return result_of(monitor, witness.states)


def resumed_in_trouble():
    """The healthy checkpoint is on the first node alone."""
    healthy = fit(Breaking("rate"), ddp(), faults.EPOCH + 1, recover=False)["states"][48]
    return fit(Breaking("rate"), ddp(), path="last.ckpt") | {"healthy": healthy}


def plain_loop(fault, shards):
    model, states, step = Breaking(fault), {}, 0
    if shards:
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for part in (model.backbone, model.projector):
            fully_shard(part, mesh=mesh)
    wrapped = model if shards else DistributedDataParallel(model)
    optimiser = torch.optim.AdamW(model.parameters(), faults.RATE)
    with RepresentationMonitor(
        wrapped, held_out=faults.held_out(), recover=True, strict=True
    ) as monitor:
        for epoch in range(12):
            model.begin_epoch(epoch, optimiser)
            for batch in faults.training():
                states[step] = state_of(model, optimiser)
                optimiser.zero_grad()
                wrapped([view[dist.get_rank() :: 2] for view in batch], epoch).backward()
                optimiser.step()
                step += 1
            monitor.check(epoch, step)
    return result_of(monitor, states)


def ddp():
    return DDPStrategy(timeout=TIMEOUT)


def fsdp2():
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)


SCENARIOS = {
    "DDP, rate": lambda: fit(WithATeacher("rate"), ddp()),
    "DDP, one bad batch": lambda: fit(Breaking("corrupt"), ddp()),
    "FSDP2, rate": lambda: fit(Sharded("rate"), fsdp2()),
    "FSDP2, one bad batch": lambda: fit(Sharded("corrupt"), fsdp2()),
    "FSDP2, the last epoch": lambda: fit(Sharded("rate"), fsdp2(), faults.EPOCH + 1),
    "FSDP, rate": lambda: fit(Breaking("rate"), CpuFSDP()),
    "a plain loop, DDP": lambda: plain_loop("rate", shards=False),
    "a plain loop, FSDP2": lambda: plain_loop("rate", shards=True),
    "resumed": resumed_in_trouble,
}

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=TIMEOUT)
    results, home = {}, os.getcwd()
    for name, scenario in SCENARIOS.items():
        os.mkdir(folder := os.path.join(home, name))
        os.chdir(folder)
        try:
            results[name] = scenario()
        except Exception:
            results[name] = traceback.format_exc()
    torch.save(results, os.path.join(home, "results.pt"))
    dist.destroy_process_group()
