"""What a program can depend on, as JSON types.

`python -m tests.surface` prints it, to be kept in fixtures/surface/ at each release.
"""

import importlib
import inspect
import json
import re
import tempfile
from contextlib import redirect_stdout
from io import StringIO

from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.models import Collapsing, held_out, train_loader, trainer_with
from uniformity_monitor import UniformityMonitor
from uniformity_monitor.cli import main

MODULES = ["", ".functional", ".losses", ".rules"]
HOMES = {
    "callback": ["UniformityMonitor"],
    "monitor": ["RepresentationMonitor"],
    "metric": ["RepresentationMetric"],
    "report": ["Report", "Alert"],
}


def arguments(function):
    """Each argument's place, or None if it is a keyword, and its default."""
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
    modules = dict.fromkeys(MODULES) | {f".{m}": names for m, names in HOMES.items()}
    for suffix, names in modules.items():
        module = importlib.import_module("uniformity_monitor" + suffix)
        for name in names or module.__all__:
            thing, path = getattr(module, name), f"{suffix}.{name}"[1:]
            found[path] = arguments(thing) if callable(thing) and name != "Rule" else {}
            for member in members(thing) if inspect.isclass(thing) else ():
                value = getattr(thing, member)
                found[f"{path}.{member}"] = arguments(value) if inspect.isroutine(value) else {}
    return found


def flags():
    return sorted(
        f"{name} {flag} {choice}".strip()
        for name, command in {"": main, **main.commands}.items()
        for parameter in command.params
        for flag in parameter.opts + parameter.secondary_opts
        for choice in getattr(parameter.type, "choices", [""])
    )


def logged_keys(folder):
    """Of a run that is stopped, and of one without held-out data."""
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
        surface = {"signatures": signatures(), "flags": flags(), "keys": logged_keys(scratch)}
    print(json.dumps(surface))
