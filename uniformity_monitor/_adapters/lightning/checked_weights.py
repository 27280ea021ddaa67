"""Keep the weights that a check measured in a checkpoint whose `state_dict` may hold others.

Weight averaging stores the average there, a model may drop or rename entries as it is saved, and
the model's `on_train_epoch_end` runs between the check and the save.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from fsspec.core import url_to_fs
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from uniformity_monitor._checkpoints.reading import read_checkpoint, require_plain_weights
from uniformity_monitor._torch._compat import is_ordinary

_KEY = "uniformity_monitor_weights"
_MAX_FROZEN_SHARE = 2 / 3


def copy_weights(model: nn.Module) -> dict[str, Tensor]:
    """Copy the weights to the CPU, except a large frozen base. A small one may be a teacher."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
    sizes = {name: parameter.numel() for name, parameter in parameters.items()}
    is_large = sum(sizes[name] for name in frozen) > _MAX_FROZEN_SHARE * sum(sizes.values())
    return {
        name: value.to("cpu", copy=True)
        for name, value in model.state_dict().items()
        if not (is_large and name in frozen) and isinstance(value, Tensor) and is_ordinary(value)
    }


def add_weights(
    checkpoint: dict[str, Any], checked: Mapping[str, Tensor], model: nn.Module
) -> None:
    """Add the checked weights that the checkpoint's `state_dict` lacks, usually none."""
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
    if not _fits(_weights_for(model, checkpoint), model) and hasattr(model, "configure_model"):
        # As a Trainer would, let the model build its layers and resize its buffers.
        model.configure_model()  # type: ignore[operator]
        model.on_load_checkpoint(checkpoint)  # type: ignore[operator]
    weights = _weights_for(model, checkpoint)
    require_plain_weights(weights, path)
    model.load_state_dict(weights, strict=getattr(model, "strict_loading", True))


def _weights_for(model: nn.Module, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    weights: dict[str, Any] = checkpoint.get("state_dict", {})
    if (added := checkpoint.get(_KEY)) is None:
        return weights
    own = model.state_dict()
    # Frozen weights that the model leaves out of its checkpoints stay as they are.
    known = {**own, **weights, **added["tensors"]}
    checked = OrderedDict((name, known[name]) for name in added["names"] if name in known)
    for name in own.keys() - checked.keys():
        # ModelPruning makes its masks permanent as the fit ends.
        if {f"{name}_orig", f"{name}_mask"} <= checked.keys():
            checked[name] = checked.pop(f"{name}_orig") * checked.pop(f"{name}_mask")
    # Modules read their version from an attribute of the dict.
    vars(checked).update(vars(own))
    return checked


def _fits(weights: Mapping[str, Any], model: nn.Module) -> bool:
    def shapes(state: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v.shape for k, v in state.items() if isinstance(v, Tensor) and not is_lazy(v)}

    return shapes(weights) == shapes(model.state_dict())


def _are_equal(saved: Any, checked: Tensor) -> bool:
    is_alike = isinstance(saved, Tensor) and saved.dtype == checked.dtype
    return is_alike and torch.equal(saved.cpu(), checked)
