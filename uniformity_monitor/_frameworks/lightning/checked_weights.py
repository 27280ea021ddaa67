"""Keep the weights that a check measured in a checkpoint whose `state_dict` may hold others.

Weight averaging stores the average there, a model may drop or rename entries as it is saved, and
its own end of the epoch comes between the check and the save.
"""

from collections.abc import Mapping
from typing import Any

import torch
from fsspec.core import url_to_fs
from torch import Tensor, nn

from uniformity_monitor._capture._compat import is_ordinary
from uniformity_monitor._engine.checkpoint_reading import read_checkpoint, require_plain_weights

_KEY = "uniformity_monitor_weights"


def copy_of(model: nn.Module) -> dict[str, Tensor]:
    """The trainable parameters and the buffers, on the host."""
    parameters = model.named_parameters(remove_duplicate=False)
    frozen = {name for name, parameter in parameters if not parameter.requires_grad}
    return {
        name: value.to("cpu", copy=True)
        for name, value in model.state_dict().items()
        if name not in frozen and isinstance(value, Tensor) and is_ordinary(value)
    }


def add_to(checkpoint: dict[str, Any], checked: Mapping[str, Tensor], model: nn.Module) -> None:
    """Add only what its `state_dict` lacks, which is usually nothing."""
    saved, names = checkpoint.get("state_dict", {}), list(model.state_dict())
    differing = {
        name: value for name, value in checked.items() if not _are_equal(saved.get(name), value)
    }
    if differing or saved.keys() != set(names):
        checkpoint[_KEY] = {"names": names, "tensors": differing}


def load_checked_weights(model: nn.Module, path: str) -> None:
    file_system, place = url_to_fs(path)
    if file_system.isdir(place) or not file_system.exists(place):
        raise ValueError(
            f"{path} is sharded, or is kept by a plugin. Give it to your Trainer as ckpt_path=."
        )
    checkpoint = read_checkpoint(path)
    weights = checkpoint.get("state_dict", {})
    if added := checkpoint.get(_KEY):
        # Frozen weights that the model leaves out of its checkpoints stay as they are.
        known = {**model.state_dict(), **weights, **added["tensors"]}
        for name in weights.keys() - added["names"]:
            del weights[name]
        weights.update({name: known[name] for name in added["names"] if name in known})
    require_plain_weights(weights, path)
    model.load_state_dict(weights, strict=getattr(model, "strict_loading", True))


def _are_equal(saved: Any, checked: Tensor) -> bool:
    is_alike = isinstance(saved, Tensor) and saved.dtype == checked.dtype
    return is_alike and torch.equal(saved.cpu(), checked)
