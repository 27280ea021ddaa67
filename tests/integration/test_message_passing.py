"""torch_geometric's layers and autoencoders, whose nodes the loss compares directly."""

import pytest
import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GAE, VGAE, GATConv, GCNConv, SAGEConv

from tests.models import rows
from tests.naive import assert_matches_one_view
from uniformity_monitor import RepresentationMonitor

EDGES = torch.randint(80, (2, 300), generator=torch.Generator().manual_seed(0))
GRAPH = Data(x=rows(80), edge_index=EDGES)


class Encoder(nn.Module):
    def __init__(self, layer, is_variational):
        super().__init__()
        self.first, self.means = layer(16, 24), layer(24, 8)
        self.scales = layer(24, 8) if is_variational else None

    def forward(self, x, edge_index):
        h = self.first(x, edge_index).relu()
        means = self.means(h, edge_index)
        return (means, self.scales(h, edge_index)) if self.scales else means


@pytest.mark.parametrize("kind", [GAE, VGAE])
@pytest.mark.parametrize("layer", [GCNConv, GATConv, SAGEConv])
def test_a_graph_autoencoder_is_measured_at_its_codes_or_their_means(layer, kind):
    torch.manual_seed(0)
    model = kind(Encoder(layer, kind is VGAE))
    with RepresentationMonitor(model, held_out=[GRAPH], strict=True) as monitor:
        loss = model.recon_loss(model.encode(GRAPH.x, EDGES), EDGES)
        (loss + model.kl_loss() / 80 if kind is VGAE else loss).backward()
        metrics = monitor.check(0)["projector"].metrics
    assert monitor.verified["projector"] is True
    assert_matches_one_view(metrics, model.eval().encode(GRAPH.x, EDGES).detach(), tolerance=1e-4)
