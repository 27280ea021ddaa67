"""Scenarios for test_distributed.py, which runs this file on two gloo processes."""

import copy
import sys
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, Dataset

from tests.diagnose import faults
from tests.models import (
    X2,
    Collapsing,
    Model,
    Stream,
    Validated,
    X,
    held_out,
    loader_of,
    train_loader,
    trainer_with,
)
from uniformity_monitor import RepresentationMetric, RepresentationMonitor, UniformityMonitor
from uniformity_monitor._session import retracer

TIMEOUT = timedelta(seconds=60)


class Noisy(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return tuple(X[index] + 0.3 * torch.randn(16) for _ in range(2))


def fit(monitor, *callbacks, model=None, data=None, validation=None, strategy=None, **options):
    model = model or Model()
    rows_run = []
    model.backbone.register_forward_hook(
        lambda module, _, output: None if module.training else rows_run.append(len(output))
    )
    strategy = strategy or DDPStrategy(timeout=TIMEOUT)
    trainer = trainer_with(
        *filter(None, [monitor]), *callbacks, devices=2, strategy=strategy, **options
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, data or train_loader(), validation)
    monitor = monitor or strict()
    return {
        "history": monitor.history,
        "baseline": monitor.baseline,
        "alerts": monitor.alerts,
        "verified": monitor.verified,
        "diagnosis": monitor.diagnosis,
        "stop_reason": monitor.stop_reason,
        "step": trainer.global_step,
        "logged": dict(trainer.callback_metrics),
        "weights": whole(trainer.strategy.lightning_module_state_dict()),
        "usage": float(getattr(model, "usage", torch.ones(1)).max()),
        "rows_run": sum(rows_run),
        "warnings": [str(w.message) for w in caught if "uniformity_monitor:" in str(w.message)],
    }


def whole(state):
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}


def strict(**options):
    return UniformityMonitor(strict=True, jsonl=False, **options)


def own_shard(rank, cut):
    part = slice(cut) if rank == 0 else slice(cut, None)
    return DataLoader(Stream(X[part], X2[part]), batch_size=16)


def fails_on_rank_one(module, x):
    if module.global_rank == 1 and module.global_step == 2:
        raise torch.OutOfMemoryError("out of memory")
    return module.embed(x)


def short_on_rank_one(module, x):
    if module.global_rank == 1 and len(x) > 5:
        raise torch.OutOfMemoryError("no room")
    return module.embed(x)


class SkipsProjector(Model):
    def validation_step(self, batch, batch_idx):
        pass


class Rescales(Collapsing):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [10 * view for view in batch] if self.trainer.training else batch


class Gathering(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("usage", torch.ones(2**15), persistent=False)

    def forward(self, x):
        dist.all_reduce(self.usage)
        return self.all_gather(self.embed(x))


class Diverging(Model):
    """Each rank's step takes a way of its own."""

    def loss(self, batch):
        backbone = self.backbone if self.global_rank else self.backbone[:3]
        return torch.pdist(self.projector(backbone(batch[0]))).neg().exp().mean()


class StopsValidating(Validated):
    def validation_step(self, batch, batch_idx):
        if not (self.global_rank and self.current_epoch):
            self.embed(batch[0])


class WithALooseWeight(Model):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(16))

    def loss(self, batch):
        return super().loss(batch) + self.offset.exp().sum()


class Sharded(Model):
    def configure_model(self):
        for part in (self.backbone, self.projector):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


class ShardedAndCollapsing(Sharded, Collapsing):
    pass


class ShardedWithTeacher(Sharded):
    def configure_model(self):
        self.teacher = copy.deepcopy(self.backbone).requires_grad_(False)
        super().configure_model()
        fully_shard(self.teacher, mesh=self.device_mesh["data_parallel"])

    @torch.no_grad()
    def on_train_batch_start(self, batch, batch_idx):
        for slow, fast in zip(self.teacher.parameters(), self.backbone.parameters(), strict=True):
            slow.lerp_(fast, 0.1)


class ShardedInHalfPrecision(Model):
    def configure_model(self):
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        for part in (self.backbone[0], self.projector):
            fully_shard(part, mesh=self.device_mesh["data_parallel"], mp_policy=policy)


class TensorParallel(Model):
    def configure_model(self):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(self.projector, self.device_mesh["tensor_parallel"], plan)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, foreach=False)


def by_data():
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)


def with_and_without(model, strategy, **options):
    monitors = strict(held_out=held_out(batch_size=30)), None
    return [fit(monitor, model=model(), strategy=strategy(), **options) for monitor in monitors]


class CpuFSDP(FSDPStrategy):
    """Lightning offers FSDP on GPUs only, but FSDP itself runs on the CPU when told to."""

    def _setup_model(self, model):
        policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy({nn.Sequential})
        return FullyShardedDataParallel(
            model,
            device_id=torch.device("cpu"),
            auto_wrap_policy=policy,
            use_orig_params=True,
            sharding_strategy=self.sharding_strategy,
            mixed_precision=self.mixed_precision,
        )

    def lightning_module_state_dict(self):
        with FullyShardedDataParallel.summon_full_params(self.model):
            tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
            return {k.replace("_fsdp_wrapped_module.", ""): v.detach().clone() for k, v in tensors}


def in_parts():
    """Two sets of different forms, and groups that no rank has whole."""
    sets = {"pairs": loader_of(X, X2, torch.arange(90) % 3), "bare": loader_of(X2[:40])}
    return strict(held_out=sets, groups=lambda batch: batch[0][:, 0] > 0)


def plain_loop(rank):
    model = Model()
    wrapped = nn.parallel.DistributedDataParallel(model)
    monitor = RepresentationMonitor(wrapped, held_out=held_out(), strict=True)
    monitor.check()
    return {"history": monitor.history, "weights": model.state_dict()}


def metric(rank):
    measure = RepresentationMetric()
    if rank == 1:
        measure.update(X, X2)
    return measure.compute()


def wrong_on_rank_one(rank):
    try:
        fit(strict(held_out=loader_of(X[:, : 16 - rank]), views=lambda batch: batch[:1]))
    except ValueError as error:
        return str(error)


def similarity_runs_out_on_rank_one(rank):
    def similarity(a, b):
        if rank:
            raise torch.OutOfMemoryError("out of memory")
        return a @ b.T

    try:
        RepresentationMonitor(Model(), held_out=held_out(), similarity=similarity)
    except ValueError as error:
        return str(error)


class Changing(Model):
    """Its projector joins after an epoch, with an offset that follows a schedule."""

    def training_step(self, batch, batch_idx):
        step, features = self.global_step, self.backbone(batch[0])
        return -torch.pdist(features if step < 2 else self.projector(features + step / 10)).mean()


SCENARIOS = {
    "training changes": lambda rank: fit(
        strict(held_out=held_out()),
        model=Changing(),
        strategy=DDPStrategy(timeout=TIMEOUT, find_unused_parameters=True),
        max_epochs=7,
    ),
    "held out": lambda rank: fit(strict(held_out=held_out())),
    "no monitor": lambda rank: fit(strict(held_out=held_out(), every_n_epochs=99)),
    "one batch": lambda rank: fit(strict(held_out=held_out(batch_size=90))),
    "labelled": lambda rank: fit(strict(held_out=loader_of(X, X2, X[:, :3].argmax(1)))),
    "parts": lambda rank: fit(in_parts()),
    "a list": lambda rank: fit(strict(held_out=list(held_out()))),
    "uneven shards": lambda rank: fit(strict(held_out=own_shard(rank, 70))),
    "an empty shard": lambda rank: fit(strict(held_out=own_shard(rank, 0))),
    "by step": lambda rank: fit(strict(held_out=held_out(), every_n_steps=1)),
    "augmented": lambda rank: fit(strict(held_out=DataLoader(Noisy(), 16), max_samples=70)),
    "padded, heard": lambda rank: fit(strict(), model=Validated(), validation=loader_of(X[:45])),
    "padded, run": lambda rank: fit(strict(), model=SkipsProjector(), validation=loader_of(X[:45])),
    "not distributed": lambda rank: fit(
        strict(), model=Validated(), validation=loader_of(X[:45]), use_distributed_sampler=False
    ),
    "training": lambda rank: fit(strict(), data=held_out(batch_size=15)),
    "collapse": lambda rank: fit(
        UniformityMonitor(held_out=held_out(), stop_on_collapse=True, keep_healthy_checkpoint=True),
        EarlyStopping("projector/vne", mode="max", patience=99),
        model=Collapsing(),
        max_epochs=30,
        logger=TensorBoardLogger("logs", version=0),
    ),
    **{
        fault: lambda rank, fault=fault: fit(
            strict(held_out=faults.held_out(), stop_on_collapse=True),
            model=faults.Faulty(fault),
            data=faults.training(),
            max_epochs=16,
        )
        for fault in ("mispaired", "stale")
    },
    "FSDP2, a collapse": lambda rank: fit(
        strict(held_out=held_out(batch_size=30), stop_on_collapse=True),
        model=ShardedAndCollapsing(),
        strategy=by_data(),
        max_epochs=30,
    ),
    "a fault": lambda rank: fit(
        UniformityMonitor(held_out=held_out(), forward=fails_on_rank_one, jsonl=False)
    ),
    "unverified": lambda rank: fit(
        strict(held_out=held_out(), stop_on_collapse=True), model=Rescales(), max_epochs=30
    ),
    "a collective": lambda rank: fit(strict(held_out=held_out(batch_size=40)), model=Gathering()),
    "steps that differ": lambda rank: fit(
        UniformityMonitor(held_out=held_out(), jsonl=False), model=Diverging()
    ),
    "plain loop": plain_loop,
    "metric": metric,
    "FSDP": lambda rank: fit(strict(held_out=held_out(batch_size=30)), strategy=CpuFSDP()),
    "FSDP, weights in the root": lambda rank: with_and_without(
        WithALooseWeight, lambda: CpuFSDP(sharding_strategy="SHARD_GRAD_OP")
    ),
    "out of memory": lambda rank: fit(strict(held_out=held_out(), forward=short_on_rank_one)),
    "FSDP, no monitor": lambda rank: fit(strict(every_n_epochs=99), strategy=CpuFSDP()),
    "FSDP2": lambda rank: fit(
        strict(held_out=held_out(batch_size=30)),
        model=Sharded(),
        strategy=ModelParallelStrategy(
            data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=True
        ),
    ),
    "FSDP2, a teacher": lambda rank: with_and_without(ShardedWithTeacher, by_data),
    "FSDP2, mixed": lambda rank: with_and_without(ShardedInHalfPrecision, by_data),
    "FSDP, mixed": lambda rank: with_and_without(
        Model, lambda: CpuFSDP(mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
    ),
    "tensor parallel": lambda rank: with_and_without(TensorParallel, ModelParallelStrategy),
    "a mistake": wrong_on_rank_one,
    "a mistake that is a lack of memory": similarity_runs_out_on_rank_one,
    "one rank stops running the layer": lambda rank: fit(
        UniformityMonitor(jsonl=False),
        model=StopsValidating(),
        validation=loader_of(X),
        max_epochs=4,
    ),
}

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=TIMEOUT)
    # A busy machine must trace as often as an idle one.
    retracer._FREE_SECONDS = 1e9
    results = {}
    for name, scenario in SCENARIOS.items():
        try:
            results[name] = scenario(dist.get_rank())
        except Exception:
            results[name] = traceback.format_exc()
            print(name, results[name], file=sys.stderr)
    torch.save(results, f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()
