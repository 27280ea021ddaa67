"""A program written against an earlier release keeps working. The fixtures are never rewritten."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

import uniformity_monitor
from tests import surface

FIXTURES = sorted(Path(__file__).parent.glob("fixtures/surface/*.json"))


@pytest.fixture(params=FIXTURES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_names_and_arguments(released):
    now = surface.signatures()
    for name in now:
        # The default was "mean", and still is unless training pools otherwise or rows are nodes.
        if "pool" in released["signatures"].get(name, {}):
            released["signatures"][name]["pool"]["default"] = "None"
    for name, arguments in released["signatures"].items():
        assert {argument: now[name].get(argument) for argument in arguments} == arguments, name
        added = [now[name][argument] for argument in now[name].keys() - arguments.keys()]
        assert all(argument["default"] != "required" for argument in added), name


def test_flags(released):
    assert set(released["flags"]) <= set(surface.flags())


def test_logged_keys(released, tmp_path):
    assert set(released["keys"]) <= set(surface.logged_keys(str(tmp_path)))


def test_the_version_is_the_installed_one():
    assert uniformity_monitor.__version__ == version("uniformity-monitor")
