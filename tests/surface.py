"""The documented names, flags and logged keys that a program can depend on, as JSON types.

`python -m tests.surface` prints them, to be kept in fixtures/surface/ at each release.
"""

import importlib
import inspect
import json
import re
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.models import Collapsing, held_out, train_loader, trainer_with
from uniformity_monitor import UniformityMonitor
from uniformity_monitor.cli import main

MODULES = ["", ".functional", ".losses", ".rules"]
ROOT = Path(__file__).parents[1]


def arguments(function):
    """Return each argument's position, or None if it is keyword-only, and its default."""
    return {
        name: {
            "place": None if each.kind is each.KEYWORD_ONLY else place,
            "default": "required" if each.default is each.empty else repr(each.default),
        }
        for place, (name, each) in enumerate(inspect.signature(function).parameters.items())
    }


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("uniformity_monitor")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    # Lightning's hooks stay there by inheritance.
    return sorted(name for name in names if not re.match("on_|setup|teardown", name))


def signatures():
    found = {}
    for suffix in MODULES:
        module = importlib.import_module("uniformity_monitor" + suffix)
        for name in module.__all__:
            thing, path = getattr(module, name), f"{suffix}.{name}"[1:]
            found[path] = arguments(thing) if callable(thing) and name != "Rule" else {}
            for member in members(thing) if inspect.isclass(thing) else ():
                value = getattr(thing, member)
                found[f"{path}.{member}"] = arguments(value) if inspect.isroutine(value) else {}
    return found


def documented(signatures):
    """Return the signatures whose names appear as code in the README or the user docs."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    texts = [page.read_text(encoding="utf-8") for page in pages if page.stem != "contributing"]
    code = re.findall(r"```.*?```|`[^`]+`", "\n".join(texts), re.S)
    shown = set(re.findall(r"\w+", " ".join(code)))
    return {path: each for path, each in signatures.items() if path.split(".")[-1] in shown}


def flags():
    return sorted(
        f"{name} {flag} {choice}".strip()
        for name, command in {"": main, **main.commands}.items()
        for parameter in command.params
        for flag in parameter.opts + parameter.secondary_opts
        for choice in getattr(parameter.type, "choices", [""])
    )


def logged_keys(folder):
    """Return the keys that are logged by a monitor that stops and one without held-out data."""
    board = TensorBoardLogger(folder)
    store = MLFlowLogger(tracking_uri=f"sqlite:///{folder}/mlflow.db", artifact_location=folder)
    extras = ["bhattacharyya", "gaussian_kl", "lidar", "stable_rank", "total_correlation"]
    monitors = [
        UniformityMonitor(held_out=held_out(), stop_on_collapse=True, extra_metrics=extras),
        UniformityMonitor("backbone", strict=True),
    ]
    trainer = trainer_with(*monitors, logger=[board, store], max_epochs=9, limit_val_batches=0)
    trainer.fit(Collapsing(), train_loader())
    tags = EventAccumulator(board.log_dir).Reload().Tags()
    data = store.experiment.get_run(store.run_id).data
    files = store.experiment.list_artifacts(store.run_id, "uniformity_monitor")
    keys = {
        "callback_metrics": trainer.callback_metrics,
        "mlflow metric": data.metrics,
        "mlflow tag": [tag for tag in data.tags if tag.startswith("uniformity_monitor")],
        "mlflow folder": [file.path for file in files],
        "checkpoint": [monitor.state_key for monitor in monitors],
        **{f"tensorboard {k}": tags[k] for k in ("scalars", "images", "histograms", "tensors")},
    }
    return sorted(f"{where}: {key}" for where, names in keys.items() for key in names)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(StringIO()):
        keys = logged_keys(scratch)
    print(json.dumps({"signatures": documented(signatures()), "flags": flags(), "keys": keys}))
