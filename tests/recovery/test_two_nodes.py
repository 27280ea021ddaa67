"""Rollbacks under DDP and FSDP, with one `torchrun` and one folder for each of two nodes."""

import pytest
import torch

from tests.launch import on_two_nodes
from tests.recovery.runs import LAST_HEALTHY, assert_put_back, assert_same
from tests.recovery.two_nodes import SCENARIOS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    folders = [tmp_path_factory.mktemp(f"node{rank}") for rank in range(2)]
    on_two_nodes("tests.recovery.two_nodes", folders, timeout=600)
    return [torch.load(folder / "results.pt", weights_only=False) for folder in folders]


@pytest.mark.parametrize("name", SCENARIOS)
def test_both_nodes_roll_back_together_and_end_healthy(nodes, name):
    first, second = (node[name] for node in nodes)
    assert isinstance(first, dict), first
    assert isinstance(second, dict), second
    assert (first["recoveries"], first["history"]) == (second["recoveries"], second["history"])
    (recovery,) = first["recoveries"]
    assert (recovery.to_step, first["status"]) == (LAST_HEALTHY, "healthy")
    assert (recovery.learning_rate is None) == ("bad batch" in name or "last epoch" in name)
    for own in (first, second):
        if name == "resumed":
            assert_same(own["states"][recovery.step]["weights"], own["healthy"]["weights"])
        else:
            assert_put_back(own["states"], recovery)
    quality = [each.metrics["view_retrieval"] for each in first["history"]]
    assert quality[-1] > 0.95 * quality[5]
