"""python -m examples.recipes byol byol+w2 --seeds 3"""

from __future__ import annotations

import logging
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from examples.recipes.presets import PRESETS
from examples.recipes.train import RECIPES, SHIFT_DEGREES, Scores, train

COLUMNS = {
    "top1": ("Top-1 %", 1),
    "top1_rotated": (f"At {SHIFT_DEGREES}° %", 1),
    "uniformity": ("Uniformity", 2),
    "wasserstein": ("W₂", 2),
    "alignment": ("Alignment", 2),
    "effective_rank": ("Effective rank", 1),
}


def table(results: dict[str, list[Scores]]) -> str:
    """Markdown: a row for each recipe, with the mean ± the standard deviation over its seeds."""

    def cell(runs: list[Scores], key: str) -> str:
        values, digits = [run[key] for run in runs], COLUMNS[key][1]
        deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
        return f"{statistics.fmean(values):.{digits}f}{deviation}"

    rows = [["Recipe", *(title for title, _ in COLUMNS.values())], ["---"] * (len(COLUMNS) + 1)]
    rows += [[f"`{name}`", *(cell(runs, key) for key in COLUMNS)] for name, runs in results.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@click.command(context_settings={"show_default": True}, epilog=f"Recipes: {', '.join(RECIPES)}.")
@click.argument("recipes", nargs=-1, type=click.Choice(list(RECIPES)), metavar="[RECIPES]...")
@click.option("--preset", "preset_name", type=click.Choice(list(PRESETS)), default="small")
@click.option("--seeds", type=click.IntRange(1), default=1, help="How many seeds, from 0.")
@click.option("--epochs", type=click.IntRange(1), help="Replaces the preset's number.")
@click.option("--data-dir", type=click.Path(path_type=Path), help="The data set's folder.")
@click.option("--out", type=click.Path(path_type=Path), default="runs/recipes", help="For logs.")
def main(
    recipes: tuple[str, ...],
    preset_name: str,
    seeds: int,
    epochs: int | None,
    data_dir: Path | None,
    out: Path,
) -> None:
    """Train the named recipes, or all of them, and print a table of their last epochs."""
    for chatty in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    preset = replace(PRESETS[preset_name], epochs=epochs or PRESETS[preset_name].epochs)
    try:
        data = preset.load(data_dir)
    except FileNotFoundError as error:
        raise click.ClickException(str(error)) from error
    show = partial(click.echo, err=True)
    results: dict[str, list[Scores]] = {}
    for name in recipes or RECIPES:
        for seed in range(seeds):
            show(f"{name}, seed {seed}")
            scores = train(name, preset, data, seed=seed, out=out, show=show)
            results.setdefault(name, []).append(scores[-1])
    click.echo(table(results))


if __name__ == "__main__":
    main()
