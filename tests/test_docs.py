"""The Python in the README, the docs and the docstrings runs, and the links lead somewhere."""

import doctest
import importlib
import pkgutil
import re
from functools import partial
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch

import uniformity_monitor
from tests.models import Validated, held_out, rows, train_loader

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:.*exists")
@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p)], ids=lambda page: page.name)
def test_snippets(page, monkeypatch):
    brief = partial(L.Trainer, max_epochs=2, accelerator="cpu", enable_progress_bar=False)
    monkeypatch.setattr("lightning.Trainer", brief)
    names = {
        "torch": torch,
        "Trainer": brief,
        "UniformityMonitor": uniformity_monitor.UniformityMonitor,
        "model": Validated(),
        "train_loader": train_loader(),
        "loader": held_out(),
        "z": rows(256, 0, 32),
        "z2": rows(256, 1, 32),
    }
    for snippet in snippets(page):
        exec(compile(snippet, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_docstrings():
    found = pkgutil.walk_packages(uniformity_monitor.__path__, "uniformity_monitor.")
    modules = [importlib.import_module(m.name) for m in found if not m.name.endswith("__main__")]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0
