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
from tests.console import printed
from tests.models import Collapsing, Validated, held_out, rows, train_loader, trainer_with
from tests.session.test_towers import FORMS, batches_of, loader

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]

# A lost check is only a warning to users, and must fail a snippet.
pytestmark = pytest.mark.usefixtures("no_fault_is_contained")


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def without_extras(page):
    """The tests of Hugging Face Trainers run the others."""
    return [snippet for snippet in snippets(page) if "transformers" not in snippet]


def names_for_snippets():
    model = Validated()
    torch.save({"state_dict": model.state_dict()}, "model.ckpt")
    make, build = FORMS["tuple"]
    return {
        "torch": torch,
        "Trainer": partial(L.Trainer, max_epochs=2, accelerator="cpu", enable_progress_bar=False),
        "UniformityMonitor": uniformity_monitor.UniformityMonitor,
        "model": model,
        "build_model": lambda rate: Validated(),
        "train_loader": train_loader(),
        "loader": held_out(),
        "checkpoints": ["model.ckpt"],
        "recommender": build(),
        "clicks": loader(batches_of(make)),
        "later_clicks": loader(batches_of(make)),
        "z": rows(256, 0, 32),
        "z2": rows(256, 1, 32),
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:.*exists")
@pytest.mark.parametrize(
    "page", list(filter(without_extras, PAGES[1:])), ids=lambda page: page.name
)
def test_snippets(page, monkeypatch):
    names = names_for_snippets()
    monkeypatch.setattr("lightning.Trainer", names["Trainer"])
    for snippet in without_extras(page):
        exec(compile(snippet, str(page), "exec"), names)


@pytest.mark.slow
def test_the_recipe_prunes_a_collapsed_trial():
    models = [Validated(), Collapsing(bad=range(1, 99))]
    names = names_for_snippets() | {"build_model": lambda rate: models.pop(0)}
    names["Trainer"] = partial(names["Trainer"], max_epochs=6)
    (recipe,) = (code for code in without_extras(ROOT / "docs/recipes.md") if "optuna" in code)
    exec(recipe.replace("n_trials=20", "n_trials=2"), names)
    assert [trial.state.name for trial in names["study"].trials] == ["COMPLETE", "PRUNED"]


@pytest.mark.slow
def test_the_readmes_first_example_runs_as_it_stands(capsys):
    exec(snippets(ROOT / "README.md")[0], {})
    shown = re.search(r"```text\n(.*?)\n```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    assert " ".join(shown.split()) in printed(capsys)


def test_the_recipe_finds_the_last_good_checkpoint():
    keep_all = L.callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    trainer = trainer_with(keep_all, max_epochs=7, enable_checkpointing=True)
    trainer.fit(Collapsing(bad=range(5, 7)), train_loader())
    names = names_for_snippets() | {"model": Collapsing()}
    names["checkpoints"] = sorted(Path("saved").iterdir())
    exec(next(code for code in snippets(ROOT / "docs/recipes.md") if "last_good" in code), names)
    assert names["last_good"].name == "epoch=4.ckpt"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = page.read_text(encoding="utf-8")
    for name, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', text):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_docstrings():
    found = pkgutil.walk_packages(uniformity_monitor.__path__, "uniformity_monitor.")
    modules = [importlib.import_module(m.name) for m in found if not m.name.endswith("__main__")]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0
