"""torch_geometric's batches and webdataset's streams."""

import pytest
import torch
import webdataset as wds
from scipy.spatial.distance import pdist
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import GCN, global_add_pool, global_mean_pool

from tests.integration.libraries import Stepping, assert_verified, contrast, fitted
from tests.models import Model, assert_measured, rows
from tests.naive import assert_matches
from uniformity_monitor import RepresentationMonitor


def graph(seed):
    nodes = 4 + seed % 7
    edges = torch.randint(nodes, (2, 12), generator=torch.Generator().manual_seed(seed))
    return Data(x=rows(nodes, seed), edge_index=edges, y=torch.tensor([seed % 3]))


GRAPHS = [Batch.from_data_list([graph(16 * b + i) for i in range(16)]) for b in range(3)]


def nodes_of(m, graphs):
    return m.encoder(graphs.x, graphs.edge_index)


@pytest.mark.parametrize(
    "embed",
    [
        lambda m, g: m.projector(global_mean_pool(nodes_of(m, g), g.batch)),
        lambda m, g: m.projector(global_add_pool(nodes_of(m, g), g.batch, g.num_graphs)),
        lambda m, g: m.projector(nodes_of(m, g)),
    ],
    ids=["mean", "sum", "a row for each node"],
)
def test_graphs(embed):
    def make():
        modules = {"encoder": GCN(16, 24, 2, dropout=0.2), "projector": nn.Linear(24, 8)}
        return Stepping(lambda m, g: contrast(embed(m, g), embed(m, g)), **modules)

    batches = [*GRAPHS, *(Batch.from_data_list([*map(graph, range(50, n))]) for n in (57, 75))]
    model, monitor = fitted(make, batches)
    assert_verified(monitor, lambda graphs: embed(model, graphs), batches)


@pytest.mark.parametrize("pool", [None, "mean"])
def test_the_budget_counts_graphs(pool):
    model = nn.ModuleDict({"encoder": GCN(16, 24, 2)})
    monitor = RepresentationMonitor(model, held_out=GRAPHS, max_samples=40, pool=pool, strict=True)
    parts = [nodes_of(model, graph(seed)).detach() for seed in range(40)]
    z = torch.stack([part.mean(0) for part in parts]) if pool else torch.cat(parts)
    assert_matches(monitor.check()["projector"].metrics, z)


@pytest.fixture
def shards(tmp_path):
    for index, part in enumerate(rows(400).split(100)):
        with wds.TarWriter(f"{tmp_path}/{index}.tar") as shard:
            for number, row in enumerate(part):
                shard.write({"__key__": f"{index}_{number}", "x.npy": row.numpy()})
    return f"{tmp_path}/{{0..3}}.tar"


@pytest.mark.parametrize(
    "finish",
    [
        lambda stream: stream,
        lambda stream: stream.batched(32),
        lambda stream: wds.WebLoader(stream.batched(32), batch_size=None),
        lambda stream: wds.WebLoader(stream, batch_size=32),
    ],
)
def test_a_web_dataset_is_batched_once(shards, finish):
    model, stream = Model(), wds.WebDataset(shards, shardshuffle=False).decode().to_tuple("x.npy")
    report = RepresentationMonitor(model, held_out=finish(stream), strict=True).check()["projector"]
    assert_measured(report.metrics, model, x=rows(400), x2=None)


def test_a_resampled_stream_is_held_fixed(shards):
    stream = wds.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(20).decode()
    monitor = RepresentationMonitor(Model(), held_out=stream.to_tuple("x.npy"), max_samples=128)
    first, *others = (monitor.check()["projector"].metrics for _ in range(3))
    assert others == [first, first]


def test_nodes_that_become_alike_under_the_models_own_pooling():
    class Nodes(nn.Linear):
        mixed = 0.0

        def forward(self, x, owners):
            nodes = super().forward(x)
            return nodes.lerp(global_mean_pool(nodes, owners)[owners], self.mixed)

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.nodes, self.head = Nodes(8, 16), nn.Linear(16, 2)

        def forward(self, graphs):
            return self.head(global_mean_pool(self.nodes(graphs.x, graphs.batch), graphs.batch))

    torch.manual_seed(0)
    no_edges = torch.zeros(2, 0, dtype=torch.long)
    graphs = [Data(torch.randn(2 + index % 5, 8), no_edges) for index in range(64)]
    model, loader = Classifier(), GraphLoader(graphs, 16)
    monitor = RepresentationMonitor(model, held_out=loader, strict=True)
    nn.functional.cross_entropy(model(next(iter(loader))), torch.arange(16) % 2).backward()
    within = [pdist(nn.Linear.forward(model.nodes, g.x).detach(), "cosine").mean() for g in graphs]
    assert monitor.check(0)["projector"].metrics["token_spread"] == pytest.approx(sum(within) / 64)
    model.nodes.mixed = 0.95
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    for epoch in range(1, 5):
        optimiser.step()
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(next(iter(loader))), torch.arange(16) % 2).backward()
        monitor.check(epoch)
    assert [alert.rule for alert in monitor.alerts] == ["partial_collapse"]
