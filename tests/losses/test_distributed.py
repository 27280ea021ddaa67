"""`gather_distributed=True` on two real processes, against one process that holds all rows."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.losses.test_values import LOSSES, randn
from uniformity_monitor.losses import WassersteinLoss

pytestmark = pytest.mark.slow

ROWS = 12
FIRST_RANK_ROWS = [6, 9, 1, 0]


def encoder():
    torch.manual_seed(0)
    return torch.nn.Linear(5, 7).double()


def step(model, loss, rows, weight=1, **options):
    model.zero_grad()
    value = loss(*model(randn(2, ROWS, 5)[:, rows]), **options)
    (weight * value).backward()
    return value.detach(), [p.grad.clone() for p in model.parameters()]


def half_precision_step(rows, **options):
    z = randn(ROWS, 5).half()[rows].requires_grad_()
    with torch.autocast("cpu"):
        value = WassersteinLoss(**options)(z)
    return value.detach(), torch.autograd.grad(value, z)[0]


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    model, results = DistributedDataParallel(encoder()), {}
    for cut in FIRST_RANK_ROWS:
        own = slice(cut, None) if rank else slice(cut)
        for name, loss in LOSSES.items():
            results[name, cut] = step(model, loss, own, gather_distributed=True)
    own = slice(4, None) if rank else slice(4)
    results["weighted"] = step(model, LOSSES["ivne"], own, 1 + 4 * rank, gather_distributed=True)
    results["local"] = step(model, LOSSES["ivne"], own)
    results["half"] = half_precision_step(own, gather_distributed=True)
    try:
        WassersteinLoss(gather_distributed=True)(randn(4, 5 + rank))
    except ValueError as error:
        results["error"] = str(error)
    torch.save(results, folder / f"{rank}.pt")
    # Gloo can abort at exit if a rank leaves early, or if DDP outlives the group.
    dist.barrier()
    del model
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(work, args=(folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_value_and_averaged_gradient_are_those_of_all_rows(ranks):
    for name, loss in LOSSES.items():
        expected = step(encoder(), loss, slice(None))
        for cut in FIRST_RANK_ROWS:
            for results in ranks:
                torch.testing.assert_close({name: results[name, cut]}, {name: expected})


def test_ranks_may_weigh_the_loss_differently(ranks):
    expected = step(encoder(), LOSSES["ivne"], slice(None), weight=(1 + 5) / 2)
    torch.testing.assert_close([results["weighted"] for results in ranks], [expected] * 2)


def test_by_default_a_rank_sees_only_its_own_rows(ranks):
    for results, own in zip(ranks, [slice(4), slice(4, None)], strict=True):
        torch.testing.assert_close(results["local"][0], step(encoder(), LOSSES["ivne"], own)[0])


def test_half_precision_rows_under_autocast(ranks):
    value, gradient = half_precision_step(slice(None))
    torch.testing.assert_close([results["half"][0] for results in ranks], [value] * 2)
    torch.testing.assert_close(torch.cat([results["half"][1] for results in ranks]) / 2, gradient)


def test_unequal_widths_raise_on_every_rank(ranks):
    for results in ranks:
        assert "[(1, 5, 64), (1, 6, 64)]" in results["error"]
