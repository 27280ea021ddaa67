"""Trainers that shard their model, which test_sharded.py runs on two CPU ranks.

accelerate offers FSDP and DeepSpeed on accelerators only, though both run on the CPU. So it is told
that the ranks are accelerators, and all else is as on a GPU.
"""

import os
from unittest.mock import patch

import torch
import transformers as hf
from accelerate.state import DistributedType, PartialState
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
    losses,
)

from tests.integration.hf import tiny
from tests.integration.test_transformers import bert
from uniformity_monitor import TransformersMonitor
from uniformity_monitor._torch.sharding import is_sharded

ZERO_3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
        "reduce_bucket_size": 10_000,
    },
}
BLOCKS = {"transformer_layer_cls_to_wrap": "BertLayer"}
SHARDINGS = {
    "FSDP": {"fsdp": True, "fsdp_config": BLOCKS | {"version": 1, "sync_module_states": False}},
    "FSDP2": {"fsdp": True, "fsdp_config": BLOCKS},
    "ZeRO-3": {"deepspeed": ZERO_3},
}
TEXTS = tiny.texts(75, 1)
IDS = torch.randint(5, 200, (75, 10), generator=torch.Generator().manual_seed(0))


def save_first_weights():
    tiny.sentence_model()
    bert(hf.BertForSequenceClassification).save_pretrained("classifier")


def classifier(options, callbacks):
    arguments = tiny.arguments(**options)
    data = [{"input_ids": ids, "labels": int(ids[0]) % 2} for ids in IDS]
    model = hf.BertForSequenceClassification.from_pretrained("classifier")
    return hf.Trainer(model, arguments, None, data, data, callbacks=callbacks)


def embedder(options, callbacks):
    arguments = tiny.arguments(SentenceTransformerTrainingArguments, **options)
    model = SentenceTransformer("bert", device="cpu")
    data = Dataset.from_dict({"anchor": TEXTS, "positive": tiny.reworded(TEXTS)})
    loss = losses.MultipleNegativesRankingLoss(model)
    return SentenceTransformerTrainer(model, arguments, data, data, loss, callbacks=callbacks)


def run(make, monitor):
    folder = f"{make.__name__}-{'watched' if monitor else 'alone'}"
    options = SHARDINGS[os.environ["SHARDING"]] | {"output_dir": folder, "use_cpu": False}
    trainer = make(options | {"optim": "adamw_torch"}, [monitor] if monitor else [])
    trainer.train()
    weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    if trainer.is_world_process_zero():
        torch.save(weights, f"{folder}.pt")
    return trainer


def on_the_cpu(state):
    state.device = torch.device("cpu")


if __name__ == "__main__":
    results = {}
    torch.distributed.init_process_group("gloo")
    if os.environ["RANK"] == "0":
        save_first_weights()
    torch.distributed.barrier()
    with (
        patch.object(
            PartialState, "_prepare_backend", lambda *_: ("gloo", DistributedType.MULTI_GPU)
        ),
        patch.object(PartialState, "set_device", on_the_cpu),
    ):
        for make in (classifier, embedder):
            # sentence-transformers cannot save a sharded model, in its own checkpoints either.
            can_save = make is classifier
            monitor = TransformersMonitor(
                every_n_steps=2, strict=True, keep_healthy_checkpoint=can_save
            )
            run(make, None)
            trainer = run(make, monitor)
            results[make.__name__] = {
                "history": monitor.history["projector"],
                "baseline": monitor.baseline["projector"],
                "verified": monitor.verified,
                "is_sharded": is_sharded(trainer.model_wrapped),
            }
    torch.save(results, f"rank{os.environ['RANK']}.pt")
