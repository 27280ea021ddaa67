"""DeepSpeed's ZeRO on two CPU ranks, and LitData's streaming loader."""

import pytest
import torch

from tests.launch import on_two_ranks
from tests.models import Model, X, assert_measured, train_loader, trainer_with
from tests.naive import assert_matches
from uniformity_monitor import UniformityMonitor


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    on_two_ranks("tests.integration.deepspeed_ranks", folder, timeout=600, DS_ACCELERATOR="cpu")
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_is_measured_and_unharmed(ranks, stage):
    for rank in ranks:
        watched, alone = rank[stage, True], rank[stage, False]
        assert watched["losses"] == alone["losses"]
        assert set(watched["verified"].values()) == {True}
        assert_matches(watched["reports"]["projector"].metrics, alone["z"], tolerance=1e-4)


@pytest.mark.parametrize("workers", [0, 1])
def test_litdatas_loader_still_gives_validation_every_sample(tmp_path, workers, monkeypatch):
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import Cache

    cache = Cache(str(tmp_path / "data"), chunk_size=20)
    for index, row in enumerate(X):
        cache[index] = {"x": row.clone()}
    cache.done()
    cache.merge()
    loader = StreamingDataLoader(
        StreamingDataset(str(tmp_path / "data")), batch_size=16, num_workers=workers
    )

    model, seen, monitor = Model(), [], UniformityMonitor(strict=True)
    model.validation_step = lambda batch, batch_idx: seen.append(len(batch["x"]))
    trainer_with(monitor, num_sanity_val_steps=0).fit(model, train_loader(), loader)
    assert sum(seen) == 2 * len(X)
    assert_measured(monitor.history["projector"][-1].metrics, model, x2=None)
