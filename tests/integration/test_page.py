"""The page of `report` in Chromium, on a desk and on a phone."""

from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from playwright.sync_api import expect

from tests.models import Collapsing, Model, held_out, train_loader, trainer_with
from uniformity_monitor import UniformityMonitor
from uniformity_monitor.cli import main

PHONE = {"width": 390, "height": 844}


def fit(name, model, epochs=12, **options):
    Path(name).mkdir()
    log = f"{name}/uniformity_monitor.jsonl"
    monitor = UniformityMonitor(held_out=held_out(), jsonl=log, strict=True, **options)
    trainer_with(monitor, max_epochs=epochs).fit(model, train_loader())
    return monitor, log


def show(page, *logs):
    assert CliRunner().invoke(main, ["report", *logs]).exit_code == 0
    page.goto(Path("report.html").absolute().as_uri())


def test_a_test_after_a_stop_is_shown_apart(page):
    monitor, log = fit("stopped", Collapsing(), layers="projector", stop_on_collapse=True)
    last = monitor.history["projector"][-1]
    trainer_with(monitor).test(Collapsing(), held_out(), verbose=False)
    show(page, log)
    expect(page.locator("h1")).to_have_text("1 run, 1 collapsed")
    row = page.locator(".runs tbody tr")
    expect(row).to_contain_text(f"stopped at epoch {last.epoch} (step {last.step})")
    expect(row.get_by_role("link")).to_have_text("stopped")
    expect(row.locator("[data-label='Centred effective rank']")).to_contain_text("1of 12")
    expect(page.locator(".checks:not(.evaluations) tbody tr")).to_have_count(last.epoch + 2)
    # The tested model is untrained, and so a narrow cone.
    expect(page.locator(".evaluations .status")).to_have_text("warning")


def test_a_collapse_in_another_layer_decides(page):
    layers = {"projector": "backbone", "head": "projector"}
    show(page, fit("layers", Collapsing(), layers=layers)[1])
    expect(page.locator("h1")).to_have_text("1 run, 1 collapsed")
    expect(page.locator(".runs .verdict")).to_contain_text("complete collapse in head")
    expect(page.locator("summary", has_text="Every check")).to_have_count(2)


@pytest.mark.parametrize("screen", ["desk", "phone"])
def test_a_sweep_with_long_names(page, screen):
    def model(rate):
        made = Collapsing() if rate > 0.2 else Model()
        made.configure_optimizers = lambda: torch.optim.Adam(made.parameters(), rate)
        return made

    stem = "simclr_resnet50_imagenet100_batch256_temperature0.2_cosine_lr"
    rates = [round(1e-4 * 2.7**index, 4) for index in range(9)]
    logs = [fit(f"{stem}{rate}", model(rate), 8, stop_on_collapse=True)[1] for rate in rates]
    if screen == "phone":
        page.set_viewport_size(PHONE)
    show(page, *logs)
    links = page.locator(".runs .name a").all()
    ends = {link.get_attribute("title"): link.inner_text().rpartition("lr")[2] for link in links}
    assert ends == {f"{stem}{rate}": str(rate) for rate in rates}
    scores = [float(text.split()[0]) for text in page.locator("td.ranked").all_inner_texts()]
    assert scores == sorted(scores, reverse=True)
    expect(page.locator("th.ranked")).to_contain_text("View retrieval")
    width = page.viewport_size["width"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for part in page.locator(".runs tbody tr:first-child td, .charts img").all():
        box = part.bounding_box()
        assert box["x"] + box["width"] <= width
