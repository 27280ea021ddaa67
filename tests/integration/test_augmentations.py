"""Pairs that a step makes with torchvision's transforms, or by dropping a graph's edges."""

import pytest
import torch
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCN, global_mean_pool
from torch_geometric.utils import dropout_edge
from torchvision.transforms import v2

from tests.locate.loops import alignment, in_lightning
from tests.locate.steps import Net, contrast
from tests.models import rows
from uniformity_monitor import analyze

IMAGES = rows(640, width=3 * 4 * 4).view(-1, 3, 4, 4).sigmoid().repeat_interleave(2, 2)


@torch.no_grad()
def assert_measured(monitor, batches, embed, augment):
    metrics = monitor.history["projector"][-1].metrics
    clean = torch.cat(list(map(embed, batches)))
    assert metrics["spread"] == pytest.approx(analyze(clean).metrics["spread"], abs=1e-5)
    copies = (torch.cat([embed(augment(batch)) for batch in batches * 3]) for _ in range(2))
    assert metrics["alignment"] == pytest.approx(alignment(*copies), rel=0.3)
    assert "view_retrieval" in metrics


def test_torchvisions_transforms_are_drawn_anew_for_each_batch():
    torch.manual_seed(0)
    crop = v2.RandomResizedCrop((8, 4), scale=(0.3, 1.0))
    encoder = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(96, 12))
    model = Net(augment=v2.Compose([crop, v2.RandomHorizontalFlip()]), encoder=encoder)
    batches = list(IMAGES.split(8))

    def loss(m, x):
        return contrast(m.encoder(m.augment(x)), m.encoder(m.augment(x)))

    monitor = in_lightning(model, loss, [IMAGES[:24]], batches)
    assert_measured(monitor, batches, encoder, model.augment)


def graph(seed):
    nodes = 4 + seed % 7
    edges = torch.randint(nodes, (2, 12), generator=torch.Generator().manual_seed(seed))
    return Data(x=rows(nodes, seed), edge_index=edges)


@pytest.mark.parametrize("by_node", [False, True])
def test_dropped_edges(by_node):
    torch.manual_seed(0)
    model = Net(encoder=GCN(16, 24, 2), projector=nn.Linear(24, 8))
    batches = [Batch.from_data_list([graph(30 * b + i) for i in range(28 + b)]) for b in range(3)]
    if by_node:
        batches = [Data(x=batches[0].x, edge_index=batches[0].edge_index)]

    def embed(graphs, edges=None):
        nodes = model.encoder(graphs.x, graphs.edge_index if edges is None else edges)
        return model.projector(nodes if by_node else global_mean_pool(nodes, graphs.batch))

    def loss(_, graphs):
        return contrast(*(embed(graphs, dropout_edge(graphs.edge_index)[0]) for _ in range(2)))

    monitor = in_lightning(model, loss, batches[-1:], batches)
    assert_measured(
        monitor,
        batches,
        embed,
        lambda g: g.clone().update({"edge_index": dropout_edge(g.edge_index)[0]}),
    )
