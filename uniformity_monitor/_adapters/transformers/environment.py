"""Read what the monitor needs from a Hugging Face Trainer."""

import os
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from uniformity_monitor._adapters.transformers import _compat
from uniformity_monitor._adapters.transformers.hub import default_log
from uniformity_monitor._adapters.transformers.sentences import matryoshka_width
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._core.private_names import warn_of_missing
from uniformity_monitor._sinks.registry import DASHBOARDS, Sinks
from uniformity_monitor._torch._compat import unwrapped
from uniformity_monitor._torch.runtime import Runtime
from uniformity_monitor._torch.sharding import (
    XLA,
    is_a,
    is_tensor_parallel,
    root_if_sharded,
    why_no_rollback,
    why_unsupported,
)
from uniformity_monitor._torch.wrapped_optimisers import wrapped_by

_HYPERPARAMETERS = (
    *("learning_rate", "weight_decay", "warmup_steps", "per_device_train_batch_size"),
    *("gradient_accumulation_steps", "num_train_epochs", "seed"),
)


def why_unsupported_trainer(trainer: Any) -> str:
    """Describe a setup that the monitor might harm, or return "" if the Trainer is supported."""
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    by_sequence = max(getattr(layout, name, 1) for name in ("cp_size", "sp_size")) > 1
    if trainer.args.device.type == "xla":
        return XLA
    if is_a(trainer.model, "CrossEncoder"):
        return "a CrossEncoder, which scores pairs and has no embedding"
    if is_tensor_parallel(trainer.model) or by_sequence:
        return "a Trainer that splits each sample's work over ranks"
    return why_unsupported(*trainer.model.modules())


def runtime_of(trainer: Any) -> Runtime:
    peers = Peers.of_this_process(trainer.args.device) if trainer.args.world_size > 1 else Peers()
    if peers.rank == 0:
        warn_of_missing("transformers", _compat.missing_names(trainer))
    return Runtime(
        device=trainer.args.device,
        peers=peers,
        transfer=partial(_compat.to_device, trainer),
        forward_context=trainer.accelerator.autocast,
        sharded_root=root_if_sharded(trainer.model_wrapped),
        progress_bar=peers.rank == 0 and not trainer.args.disable_tqdm,
        loss=getattr(trainer, "loss", None),
        matryoshka_width=matryoshka_width(trainer),
        other_state=partial(_other_state, trainer),
        is_traceable=not trainer.args.torch_compile,
    )


def why_no_recovery(trainer: Any) -> str:
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    config = getattr(plugin, "deepspeed_config", None)
    return why_unsupported_trainer(trainer) or why_no_rollback(
        config, wrapped_by(trainer.optimizer)
    )


def _other_state(trainer: Any) -> list[Any]:
    """Return the callbacks, the scaler, and the losses and teachers that the Trainer holds."""
    held = (v.values() if isinstance(v, dict) else [v] for v in vars(trainer).values())
    modules = [each for values in held for each in values if isinstance(each, nn.Module)]
    return [
        *(each for each in modules if unwrapped(each) is not unwrapped(trainer.model)),
        *(each for each in trainer.callback_handler.callbacks if not is_a(each, "MonitorBase")),
        *filter(None, [trainer.accelerator.scaler]),
    ]


def sinks_of(trainer: Any, jsonl: bool | str | os.PathLike[str], resources: ExitStack) -> Sinks:
    """Return the JSONL log and a sink for each dashboard callback that `report_to` added."""
    if not trainer.is_world_process_zero():
        return Sinks()
    found = {
        dashboard.title: dashboard.module.from_trainer_callback(callback, resources)
        for callback in trainer.callback_handler.callbacks
        for dashboard in DASHBOARDS.values()
        if is_a(callback, dashboard.callback_class)
    }
    chosen = {name: getattr(trainer.args, name, None) for name in _HYPERPARAMETERS}
    return Sinks(
        {title: sink for title, sink in found.items() if sink},
        log_path(trainer, jsonl),
        hyperparameters=chosen | (trainer.state.trial_params or {}),
        name=trainer.args.run_name or "",
        default_name=str(trainer.args.output_dir),
    )


def log_path(trainer: Any, jsonl: bool | str | os.PathLike[str]) -> str | None:
    if not isinstance(jsonl, bool):
        return os.fspath(jsonl)
    if not jsonl:
        return None
    # An older Trainer does not tell its callbacks of a push.
    is_pushed = trainer.args.push_to_hub or not hasattr(trainer.callback_handler, "on_push_begin")
    return default_log(_compat.output_folder(trainer), is_pushed=is_pushed)
