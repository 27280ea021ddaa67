"""The command line. Each command imports its work when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Any

import click

from uniformity_monitor import __version__
from uniformity_monitor._core.metric_table import METRICS
from uniformity_monitor.cli._console import COLLAPSE, Commands

__all__ = ["main"]

_INPUT = click.Path(exists=True, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)

_tracking_uri = click.option(
    "--tracking-uri",
    envvar="MLFLOW_TRACKING_URI",
    show_envvar=True,
    metavar="URI",
    help="The MLflow store that holds the run ids.",
)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="uniformity-monitor")
def main() -> None:
    """Measure saved embeddings, compare runs, and replay their alerts.

    \b
    Exit codes:
      0  done, and for inspect: no collapse
      1  inspect found a collapse, or a ruin beside the baseline
      2  bad input
      3  an unexpected error
    """


@main.command()
@click.argument("file", metavar="FILE...", type=_INPUT, nargs=-1, required=True)
@click.option("--second-view", type=_INPUT, help="The same samples again, for alignment.")
@click.option(
    "--baseline", type=_INPUT, help="The same samples' earlier embeddings, to judge FILE against."
)
@click.option("--baseline-second-view", type=_INPUT, help="As --second-view, for the baseline.")
@click.option(
    "--labels",
    metavar="FILE|NAME",
    help="A label for each row: a column, a key, or a file (.npy, or text with one a line).",
)
@click.option(
    "--groups",
    metavar="FILE|NAME",
    help="A group for each row, such as its language, given as for --labels. Each is judged alone.",
)
@click.option("--json", "as_json", is_flag=True, help="Print only the Report, as JSON.")
@click.option("--plot", type=_OUTPUT, metavar="PNG", help="Save a picture of the spectrum.")
@click.option("--key", metavar="KEY", help="The array or column to take, if there are several.")
@click.option("--second-key", metavar="KEY", help="The key of the second view.")
@click.option("--header/--no-header", default=None, help="Whether a table has a header.")
@click.option(
    "--keep",
    multiple=True,
    metavar="COLUMN",
    help="A column that is a dimension: its name, its number from 1, or a range such as 2-9.",
)
@click.option("--drop", multiple=True, metavar="COLUMN", help="A column to leave out.")
def inspect(file: tuple[Path, ...], **options: Any) -> None:
    """Print a report and a verdict for saved embeddings.

    Each FILE has a row for each sample: .npy, .npz, .pt, .safetensors, .parquet, .arrow,
    .feather, .h5, .jsonl, .csv, .tsv, .fvecs, or word vectors in .txt or .vec. A folder of
    shards is one FILE. Several are shown side by side.
    The exit code is 0 if they are healthy, 1 if any has collapsed or is ruined beside the
    baseline, and 2 for bad input.
    """
    from uniformity_monitor.cli._inspection import inspect_files

    if "collapsed" in inspect_files(file, **options):
        raise click.exceptions.Exit(COLLAPSE)


@main.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "-o", "--output", type=_OUTPUT, default="report.html", show_default=True, help="The page."
)
@click.option(
    "--layer",
    metavar="NAME",
    help="The layer to compare; by default the backbone for a quality, or else a shared one.",
)
@click.option(
    "--by",
    type=click.Choice([name for name, info in METRICS.items() if info.ranks_runs]),
    help="The metric that ranks the runs; by default their quality, or else effective_rank.",
)
@_tracking_uri
def report(**options: Any) -> None:
    """Compare and rank runs on one self-contained HTML page.

    Each RUN is a monitor's JSONL log or an MLflow run id.
    """
    from uniformity_monitor.cli._page import write_page

    write_page(**options)


@main.command()
@click.argument("run")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="[RULE.]FIELD=VALUE",
    help="Change a default rule, such as complete_collapse.patience=5. "
    "With no RULE, change every rule that has the field.",
)
@click.option(
    "--threshold",
    "thresholds",
    multiple=True,
    metavar="BOUND",
    help="Add a rule, such as 'effective_rank<4' or 'alignment>1'.",
)
@click.option("--without", multiple=True, metavar="RULE", help="Leave a default rule out.")
@click.option("--layer", metavar="NAME", help="The layer to replay; by default, all.")
@_tracking_uri
def replay(**options: Any) -> None:
    """Show when other rule settings would have stopped a run.

    RUN is a monitor's JSONL log or an MLflow run id.
    """
    from uniformity_monitor.cli._replaying import replay_run

    replay_run(**options)
