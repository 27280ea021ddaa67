"""Rollbacks under DeepSpeed and a sharding Trainer, and in Weights & Biases."""

import pytest
import torch
from lightning.pytorch.loggers import WandbLogger

from tests.diagnose.faults import Faulty
from tests.integration.offline_wandb import finished_run
from tests.launch import on_two_nodes
from tests.recovery.runs import LAST_HEALTHY, assert_put_back, recovered
from uniformity_monitor._torch.sharding import why_no_rollback


@pytest.mark.parametrize("sharding", ["ZeRO", "FSDP2"])
def test_two_nodes_put_their_shards_back(sharding, tmp_path_factory):
    folders = [tmp_path_factory.mktemp(f"node{rank}") for rank in range(2)]
    options = {"SHARDING": sharding, "DS_ACCELERATOR": "cpu"}
    if sharding == "ZeRO":
        options["ACCELERATE_USE_DEEPSPEED"] = "true"
    on_two_nodes("tests.integration.recovering_ranks", folders, timeout=600, **options)
    first, second = (torch.load(each / "results.pt", weights_only=False) for each in folders)
    assert first.keys() == second.keys() != set()
    for name, own in [*first.items(), *second.items()]:
        (recovery,) = own["recoveries"]
        assert (recovery.to_step, own["status"]) == (LAST_HEALTHY, "healthy"), name
        assert_put_back(own["states"], recovery)
        quality = [each.metrics["view_retrieval"] for each in own["history"]]
        assert quality[-1] > 0.95 * quality[5], name


def test_offloading_to_nvme_is_refused():
    zero = {"stage": 3, "offload_optimizer": {"device": "nvme"}}
    assert "NVMe" in why_no_rollback({"zero_optimization": zero})
    assert (
        why_no_rollback({"zero_optimization": zero | {"offload_optimizer": {"device": "cpu"}}})
        == ""
    )


def test_weights_and_biases_marks_the_rollback():
    heard, logger = [], WandbLogger(name="night-run", offline=True)
    recovered(Faulty("rate"), trainer={"logger": logger}, notify=heard.append)
    run = finished_run()
    counts = [row["projector/rollbacks"] for row in run.rows if "projector/rollbacks" in row]
    assert (counts[0], counts[-1], counts) == (0, 1, sorted(counts))
    assert any("Rolled back" in str(value) for value in run.summary.values())
    assert heard
    assert all("night-run" in text for text in heard)
