"""Draw the synthetic experiments of Fang et al. (2024) and the theorems of Kim et al. (2023).

python examples/paper_figures.py --out runs/figures
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import torch
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import normalize, pad

from uniformity_monitor import analyze, functional
from uniformity_monitor.losses import VNELoss

METRICS = {"uniformity": functional.uniformity, "W₂": functional.wasserstein_uniformity}


def gaussian(rows: int, live: int, dim: int | None = None) -> Tensor:
    """Unit rows that are uniform in the first `live` of `dim` coordinates."""
    return pad(normalize(torch.randn(rows, live)), (0, (dim or live) - live))


def grid(title: str, rows: int, columns: int) -> tuple[Figure, list[list[Axes]]]:
    figure = Figure(figsize=(3.1 * columns, 2.5 * rows + 0.6), layout="constrained")
    figure.suptitle(title)
    axes = figure.subplots(rows, columns, squeeze=False)
    return figure, axes.tolist()


def plot_metrics(
    column: Sequence[Axes], xs: Sequence[float], make: Callable[..., Tensor], label: str = ""
) -> None:
    """Uniformity above W₂, for the rows `make(x)` as they are."""
    matrices = [make(x) for x in xs]
    for axes, (name, metric) in zip(column, METRICS.items(), strict=True):
        axes.plot(xs, [metric(z, normalize=False) for z in matrices], "o-", ms=4, label=label)
        axes.set_ylabel(name)


def properties(rows: int) -> Figure:
    figure, (top, bottom) = grid(
        "The four properties (d=32, half zeroed; lower is more uniform)", 2, 4
    )
    z = gaussian(min(rows, 1000), 16, 32)
    changes: dict[str, Callable[[int], Tensor]] = {
        "Permute rows: must not move": lambda k: z[torch.randperm(len(z))] if k else z,
        "Clone rows: must not move": lambda k: z.repeat(1 + k, 1),
        "Clone features: must rise": lambda k: z.repeat(1, 1 + k),
        "Add 32 zero columns: must rise": lambda k: pad(z, (0, 32 * k)),
    }
    for (title, change), *column in zip(changes.items(), top, bottom, strict=True):
        plot_metrics(column, range(4), change)
        column[0].set_title(title, fontsize=10)
        column[1].set_xlabel("times applied")
        for axes in column:
            # A floor on the range, so that a flat line is not drawn as magnified rounding error.
            low, high = axes.get_ylim()
            if high - low < 0.04:
                axes.set_ylim((low + high) / 2 - 0.02, (low + high) / 2 + 0.02)
            axes.set_xticks(range(4))
    return figure


def sensitivity(rows: int) -> Figure:
    figure, (top, bottom) = grid("Sensitivity (lower is more uniform)", 2, 3)
    by_degree, by_dimension, by_distribution = zip(top, bottom, strict=True)
    percents = [0, 10, 25, 50, 75, 90, 95, 99]
    plot_metrics(by_degree, percents, lambda percent: gaussian(rows, 200 - 2 * percent, 200))
    by_degree[1].set_xlabel("% of 200 dimensions zeroed")
    for zeroed in (0.25, 0.5, 0.75):
        plot_metrics(
            by_dimension,
            [16, 32, 64, 128, 256],
            lambda dim, live=1 - zeroed: gaussian(rows, int(live * dim), dim),
            f"{zeroed:.0%} zeroed",
        )
    by_dimension[0].legend()
    by_dimension[1].set_xlabel("dimension")
    samples = distributions(rows, 256)
    for axes, (name, metric) in zip(by_distribution, METRICS.items(), strict=True):
        bars = axes.barh(list(samples), [metric(z).item() for z in samples.values()])
        axes.bar_label(bars, fmt=" %.2f ")
        axes.set(xlabel=f"{name}, d=256", xmargin=0.5)
        axes.invert_yaxis()
    return figure


def distributions(rows: int, dim: int) -> dict[str, Tensor]:
    noise = torch.randn(rows, dim)
    return {
        "N(0, I)": noise,
        "N(0, diag 1/i)": noise / torch.arange(1, dim + 1).sqrt(),
        "mixture of 4": noise + torch.randn(4, dim)[torch.arange(rows) % 4],
        "N(1, I)": noise + 1,
        "uniform [0, 1]": torch.rand(rows, dim),
    }


def collapse(rows: int) -> Figure:
    figure, [[spectra, circles, ranks]] = grid("Two ways to collapse", 1, 3)
    z = gaussian(rows, 64)
    for zeros in (192, 64, 0):
        spectrum = analyze(pad(z, (0, zeros))).centred_spectrum
        shares = torch.linspace(0, 100, len(spectrum))
        spectra.semilogy(shares, [max(x, 1e-6) for x in spectrum], label=f"{zeros} zeros")
    spectra.set(title="Padding d=64", xlabel="% of dimensions", ylabel="eigenvalue (0 at 1e-6)")
    spectra.legend()
    means, noise = [0, 0.5, 1, 2, 4, 8, 16, 32], torch.randn(rows, 2)
    for radius, mean in enumerate((0, 2, 8, 32), start=1):
        circles.scatter(*(radius * normalize(noise[:200] + mean)).T, s=5, label=f"k={mean}")
    circles.set(title="N(k·1, I) on the circle", aspect="equal", xticks=[], yticks=[])
    circles.set(xlim=(-4.3, 4.3), ylim=(-4.3, 4.3))
    circles.legend(loc="lower center", ncols=2)
    ranks.plot(
        means, [functional.effective_rank(noise + k) for k in means], "o-", label="effective rank"
    )
    ranks.plot(means, [METRICS["W₂"](noise + k) for k in means], "o-", label="W₂")
    ranks.set(title="A large mean", xlabel="k")
    ranks.legend()
    return figure


def density(rows: int) -> Figure:
    figure, [panels] = grid("A coordinate of the uniform sphere approaches N(0, 1/d)", 1, 4)
    x = torch.linspace(-4, 4, 200)
    for axes, dim in zip(panels, (2, 4, 16, 128), strict=True):
        scaled = math.sqrt(dim) * gaussian(10 * rows, dim)[:, 0]
        axes.hist(scaled.numpy(), bins=51, density=True, label="sphere")
        axes.plot(x, torch.distributions.Normal(0, 1).log_prob(x).exp(), label="Gaussian")
        axes.set(title=f"d={dim}", xlabel="coordinate × √d")
    panels[0].set_ylabel("density")
    panels[0].set_ylim(0, 2.2)
    panels[0].legend()
    return figure


def entropy(rows: int) -> Figure:
    figure, [[bound, tall, wide, forms]] = grid("Von Neumann entropy", 1, 4)
    ranks = [1, 2, 4, 8, 16, 32, 64]
    bound.plot(ranks, [math.log(k) for k in ranks], "k", label="log rank")
    for label, power in {"flat": 0.0, "variance 1/i": -0.5, "variance 1/i²": -1.0}.items():
        matrices = [torch.randn(rows, k) * torch.arange(1, k + 1) ** power for k in ranks]
        bound.plot(ranks, [functional.von_neumann_entropy(z) for z in matrices], "o", label=label)
    bound.set(title="VNE ≤ log rank", xlabel="rank", ylabel="VNE", xscale="log")
    bound.legend()

    path = ascent(256, 16)
    # Mirrored rows have the zero mean that the theorem assumes.
    plot_ascent(tall, path, lambda u: functional.total_correlation(torch.cat([u, -u])))
    tall.set(title="Raising VNE, N=256, d=16", ylabel="total correlation")
    plot_ascent(wide, ascent(16, 32), lambda u: torch.dist(u @ u.T, torch.eye(len(u))))
    wide.set(title="Raising VNE, N=16, d=32", ylabel="‖UUᵀ − I‖")

    by_svd = [torch.special.entr(torch.linalg.svdvals(u) ** 2 / len(u)).sum() for u in path]
    forms.plot(by_svd, "k", label="singular values")
    forms.plot([functional.von_neumann_entropy(u) for u in path], "o", markevery=5, label="eig ρ")
    forms.set(title="The two forms agree", xlabel="gradient step", ylabel="VNE")
    forms.legend()
    return figure


def ascent(rows: int, dim: int, steps: int = 60) -> list[Tensor]:
    """Correlated unit rows, at each step of gradient ascent on their VNE."""
    path = [normalize(torch.randn(rows, dim).double().cumsum(1))]
    for _ in range(steps):
        u = path[-1].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(VNELoss()(u), u)
        path.append(normalize(path[-1] - 0.02 * rows * gradient))
    return path


def plot_ascent(axes: Axes, path: list[Tensor], measure: Callable[[Tensor], Tensor]) -> None:
    axes.plot([functional.von_neumann_entropy(u) for u in path], list(map(measure, path)), ".-")
    axes.axvline(math.log(min(path[0].shape)), color="k", linestyle=":", label="maximal VNE")
    axes.set_xlabel("VNE")
    axes.legend()


FIGURES = [properties, sensitivity, collapse, density, entropy]


@click.command(context_settings={"show_default": True})
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="runs/figures")
@click.option("--rows", type=click.IntRange(256), default=10_000, help="Rows in a sample.")
def main(out: Path, rows: int) -> None:
    """Write one PNG for each group of claims."""
    out.mkdir(parents=True, exist_ok=True)
    for draw in FIGURES:
        torch.manual_seed(0)
        path = out / f"paper-{draw.__name__}.png"
        with rc_context({"legend.fontsize": 8}):
            draw(rows).savefig(path, dpi=80)
        click.echo(path)


if __name__ == "__main__":
    main()
