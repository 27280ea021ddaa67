"""Keep the weights that a check measured beside a Trainer's own files, and load them back.

A model's own format may rename, cast or leave out weights, and reading it may run code. So a small
file says which tensors of `model.safetensors` are the model's as they are, and holds the others.
"""

import os
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model
from torch import Tensor, nn

from uniformity_monitor._adapters.transformers import _compat
from uniformity_monitor._checkpoints.reading import read_checkpoint, require_plain_weights
from uniformity_monitor._torch.sharding import is_a

_OWN_FILE, _TRAINERS_FILE = "checked_weights.pt", "model.safetensors"


def save_checked_weights(model: nn.Module, folder: str) -> None:
    """Add the checked weights to a folder in which the Trainer has saved the model."""
    weights, is_partial = model.state_dict(), _has_adapters(model)
    if is_partial:
        # As in the Trainer's checkpoints, the frozen base is left out.
        parameters = model.named_parameters(remove_duplicate=False)
        frozen = tuple(name for name, parameter in parameters if not parameter.requires_grad)
        for name in [name for name in weights if name.startswith(frozen)]:
            del weights[name]
    keys = _keys_in(os.path.join(folder, _TRAINERS_FILE), weights)
    for name in keys:
        del weights[name]
    contents = {"tensors": weights, "keys": keys, "is_partial": is_partial}
    torch.save(contents, os.path.join(folder, _OWN_FILE))


def load_checked_weights(model: nn.Module, folder: str) -> None:
    if not os.path.exists(path := os.path.join(folder, _OWN_FILE)):
        _load_as_the_library_does(model, folder)
        return
    contents = read_checkpoint(path)
    weights = contents["tensors"]
    if contents["keys"]:
        saved = load_file(os.path.join(folder, _TRAINERS_FILE))
        weights.update({name: saved[key] for name, key in contents["keys"].items()})
    require_plain_weights(weights, path)
    if unknown := weights.keys() - model.state_dict().keys():
        raise ValueError(f"{folder} is of another model: this one has no {min(unknown)}.")
    model.load_state_dict(weights, strict=not contents["is_partial"])


def _has_adapters(model: nn.Module) -> bool:
    return any("peft_config" in vars(module) for module in model.modules())


def _keys_in(file: str, weights: Mapping[str, Any]) -> dict[str, str]:
    """Map each weight that the file holds unchanged to its key there, which may lack a prefix."""
    if not os.path.exists(file):
        return {}
    found = {}
    with safe_open(file, "pt") as saved:
        keys = set(saved.keys())
        for name, value in weights.items():
            parts = name.split(".")
            endings = (".".join(parts[start:]) for start in range(len(parts)))
            key = next((ending for ending in endings if ending in keys), None)
            if key and isinstance(value, Tensor):
                tensor = saved.get_tensor(key)
                if tensor.dtype == value.dtype and torch.equal(tensor, value.cpu()):
                    found[name] = key
    return found


def _load_as_the_library_does(model: Any, folder: str) -> None:
    """Load a folder without the monitor's file, as from a sharded run or state version 3."""
    if is_a(model, "PeftModel"):
        for adapter in model.active_adapters:
            own = folder if adapter == "default" else os.path.join(folder, adapter)
            model.load_adapter(own, adapter, is_trainable=True)
    elif os.path.exists(os.path.join(folder, "modules.json")):
        model.load_state_dict(_compat.sentence_model_like(model, folder).state_dict())
    elif is_a(model, "PreTrainedModel") and os.path.exists(os.path.join(folder, "config.json")):
        saved = type(model).from_pretrained(folder, config=model.config, dtype=model.dtype)
        model.load_state_dict(saved.state_dict())
    elif os.path.exists(file := os.path.join(folder, _TRAINERS_FILE)):
        load_model(model, file)
    elif os.path.exists(file := os.path.join(folder, "pytorch_model.bin")):
        model.load_state_dict(torch.load(file, "cpu", weights_only=True))
    else:
        raise ValueError(
            f"{folder} holds no weights that fit a {type(model).__name__} by themselves. Give it "
            "to your Trainer as resume_from_checkpoint=."
        )
