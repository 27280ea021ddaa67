"""Sharded runs that break, which test_recovery.py starts on two nodes that share no folder."""

import os
from unittest.mock import patch

import deepspeed
import torch
import torch.distributed as dist
from accelerate.state import DistributedType, PartialState

from tests.diagnose import faults
from tests.integration.hf.sharded_ranks import ZERO_3, on_the_cpu
from tests.recovery import test_transformers as hf_runs
from tests.recovery.runs import copied
from tests.recovery.two_nodes import Breaking, result_of
from uniformity_monitor import RepresentationMonitor


def whole_state(model, optimiser):
    """DeepSpeed's own accessors give each weight, its float32 master and its moments."""

    def of(weight):
        with deepspeed.zero.GatheredParameters([weight]):
            own = weight.detach().clone()
        master = deepspeed.utils.safe_get_full_fp32_param(weight)
        return own, [master, deepspeed.utils.safe_get_full_optimizer_state(weight, "exp_avg")]

    weights, states = zip(*map(of, model.parameters()), strict=True)
    return copied({"weights": weights, "optimisers": states})


def plain_loop(stage, fault):
    model, states, step = Breaking(fault), {}, 0
    zero = ZERO_3["zero_optimization"] | {"stage": stage, "allgather_bucket_size": 10_000}
    engine, optimiser, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), faults.RATE),
        config={"train_micro_batch_size_per_gpu": 32, "zero_optimization": zero},
    )
    with RepresentationMonitor(
        engine, held_out=faults.held_out(), recover=True, strict=True
    ) as monitor:
        for epoch in range(10):
            model.begin_epoch(epoch, optimiser)
            for batch in faults.training():
                states[step] = whole_state(model, optimiser) if step >= 48 else None
                engine.backward(engine([view[dist.get_rank() :: 2] for view in batch], epoch))
                engine.step()
                step += 1
            monitor.check(epoch, step)
    return result_of(monitor, states)


class UnderZero(hf_runs.Fault):
    def state_of(self, model, optimiser):
        return whole_state(model, optimiser) if self.step >= 48 else None


def trainer(fault, **options):
    monitor = hf_runs.recovering()
    sizes = {"per_device_train_batch_size": 32, "max_steps": 80}
    hf_runs.train(monitor, fault, use_cpu=False, **sizes, **options)
    return result_of(monitor, fault.states)


SCENARIOS = {
    "ZeRO": {
        "a plain loop, ZeRO-2": lambda: plain_loop(2, "rate"),
        "a plain loop, ZeRO-3": lambda: plain_loop(3, "rate"),
        "a Trainer, ZeRO-3": lambda: trainer(UnderZero("rate"), deepspeed=ZERO_3),
    },
    "FSDP2": {
        "a Trainer, FSDP2": lambda: trainer(
            hf_runs.Fault("rate"),
            fsdp=True,
            fsdp_config={"transformer_layer_cls_to_wrap": "Sequential"},
        ),
    },
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    with (
        patch.object(
            PartialState, "_prepare_backend", lambda *_: ("gloo", DistributedType.MULTI_GPU)
        ),
        patch.object(PartialState, "set_device", on_the_cpu),
    ):
        results = {name: run() for name, run in SCENARIOS[os.environ["SHARDING"]].items()}
    torch.save(results, "results.pt")
