"""The passes that a diagnosis makes on training's own calls."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.models import X2, X
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._diagnose.experiments import matching_of_calls
from uniformity_monitor._embed.embedder import Embedder, RoutedLayer
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.route import FunctionRoute
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor.callback import UniformityMonitor


class Clustering(nn.Module):
    """Only a training step calls its prototypes."""

    def __init__(self, finish):
        super().__init__()
        self.projector, self.prototypes, self.finish = nn.Linear(16, 3), nn.Linear(3, 20), finish

    def forward(self, x):
        return self.finish(self.projector(x))


def matching_in(model, layer=None):
    runtime = Runtime(device=torch.device("cpu"), peers=Peers(), transfer=lambda batch: batch)
    runner = Runner.of(model, UniformityMonitor()._settings, runtime)
    layer = layer or Layer("projector", "prototypes", read_input=True)
    routed = RoutedLayer(layer, FunctionRoute("model(x)", model), 3, "", True)
    embedder = Embedder(runner, {"projector": routed})
    with runner.isolated():
        return matching_of_calls(embedder, "projector", "", [[((X,), {}), ((X2,), {})]])


def test_a_layer_that_the_called_module_does_not_run_gives_way_to_its_output():
    torch.manual_seed(0)
    model = Clustering(lambda z: z)
    cosines = F.normalize(model(X)) @ F.normalize(model(X2)).T
    further = (cosines < cosines.diagonal()[:, None]).sum(1) / (len(X) - 1)
    assert matching_in(model).share == pytest.approx(further.mean().item(), abs=1e-3)


def test_there_is_no_matching_if_that_output_has_no_rows():
    assert matching_in(Clustering(torch.sum)) is None


def test_a_layer_inside_the_called_module_is_taken_as_it_runs():
    torch.manual_seed(0)
    model = Clustering(torch.sum)
    cosines = F.normalize(model.projector(X)) @ F.normalize(model.projector(X2)).T
    further = (cosines < cosines.diagonal()[:, None]).sum(1) / (len(X) - 1)
    matching = matching_in(model, Layer("projector", "projector"))
    assert matching.share == pytest.approx(further.mean().item(), abs=1e-3)
