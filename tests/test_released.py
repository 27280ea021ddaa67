"""A program that uses only the documented names of an earlier release keeps working."""

import json
import re
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch import nn

import uniformity_monitor
from tests import surface
from tests.naive import assert_matches
from uniformity_monitor import RepresentationMonitor

FIXTURES = sorted(Path(__file__).parent.glob("fixtures/surface/*.json"))


@pytest.fixture(params=FIXTURES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_names_and_arguments(released):
    now, changed = surface.signatures(), set()
    for name, arguments in released["signatures"].items():
        for argument, then in arguments.items():
            assert now[name][argument]["place"] == then["place"], (name, argument)
            changed.add((argument, then["default"], now[name][argument]["default"]))
        added = [now[name][argument] for argument in now[name].keys() - arguments.keys()]
        assert all(argument["default"] != "required" for argument in added), name
    # The next test holds this one to what it did.
    assert {each for each in changed if each[1] != each[2]} <= {("pool", "'mean'", "None")}


def test_only_documented_members_are_recorded_for_a_release():
    found = {"UniformityMonitor.history": {}, "UniformityMonitor.some_helper": {}}
    assert list(surface.documented(found)) == ["UniformityMonitor.history"]


def test_tokens_are_still_averaged_unless_training_pools_otherwise():
    model, tokens = nn.Linear(4, 8), torch.randn(64, 5, 4)
    (report,) = RepresentationMonitor(model, "output", held_out=[tokens]).check().values()
    assert_matches(report.metrics, model(tokens).mean(1))


def test_flags(released):
    assert set(released["flags"]) <= set(surface.flags())


@pytest.fixture(scope="module")
def logged_keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return set(surface.logged_keys(str(folder)))


def test_logged_keys(released, logged_keys):
    assert set(released["keys"]) <= logged_keys


def test_the_changelog_leads_with_this_version_and_has_each_release():
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    versions = re.findall(r"^## (\S+)", changelog, re.M)
    assert versions[0] == uniformity_monitor.__version__
    assert versions == sorted(set(versions), key=Version, reverse=True)
    assert {path.stem for path in FIXTURES} <= set(versions)
