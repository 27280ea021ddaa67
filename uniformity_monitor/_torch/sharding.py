"""Helpers for models whose weights are split over ranks. Class names are used to avoid imports."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from uniformity_monitor._torch._compat import can_free_gathered, free_gathered
from uniformity_monitor._torch.transforms import plain_tensor

XLA = "XLA, which would compile a graph for every shape in a check"
_UNSUPPORTED = {
    "XLAStrategy": XLA,
    "XLAFSDPStrategy": XLA,
    "MegatronStrategy": "Megatron, whose ranks may each hold only part of the pipeline",
    "PipelineModule": "pipeline parallelism, where no rank holds the whole model",
}


def class_names(things: Iterable[Any]) -> set[str]:
    return {base.__name__ for thing in things for base in type(thing).__mro__}


def is_a(thing: object, *names: str) -> bool:
    return bool(class_names([thing]) & set(names))


def is_sharded(root: nn.Module) -> bool:
    """Return whether any weight is gathered on demand, by FSDP or by DeepSpeed's ZeRO-3."""
    by_fsdp = class_names(root.modules()) & {"FullyShardedDataParallel", "FSDPModule"}
    return bool(by_fsdp) or any(hasattr(parameter, "ds_id") for parameter in root.parameters())


def root_if_sharded(root: nn.Module) -> nn.Module | None:
    return root if is_sharded(root) else None


def reshard(modules: Iterable[Any]) -> None:
    """Free gathered weights. An FSDP root keeps them for backward, at odds with the optimiser."""
    for module in modules:
        if is_a(module, "FSDPModule"):
            module.reshard()
        elif is_a(module, "FullyShardedDataParallel"):
            free_gathered(module)


def partition(weights: Iterable[Any]) -> None:
    """Free the small weights that ZeRO-3 keeps gathered, so that it reads their shards again."""
    for weight in weights:
        if hasattr(weight, "ds_id") and weight.numel():
            weight.partition()


def is_tensor_parallel(model: nn.Module) -> bool:
    """Return whether the model is tensor-parallel, so that ranks need the same samples."""
    meshes = [p.device_mesh for p in model.parameters() if hasattr(p, "device_mesh")]
    by_fsdp2 = "FSDPModule" in class_names(model.modules())
    return any(
        not by_fsdp2 or {"tp", "tensor_parallel"} & set(mesh.mesh_dim_names or ())
        for mesh in meshes
    )


def full_tensor(tensor: Tensor) -> Tensor:
    """Gather what tensor parallelism splits, or `vmap` hides, of an output. Call on every rank."""
    tensor = plain_tensor(tensor)
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a weight, which DeepSpeed and DTensor store differently."""
    tensor = getattr(tensor, "ds_tensor", tensor).detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def why_no_rollback(deepspeed_config: Any, optimisers: Iterable[Any] = ()) -> str:
    """Describe a set-up whose training state cannot be copied, or return "" if there is none."""
    zero = deepspeed_config.get("zero_optimization") if isinstance(deepspeed_config, dict) else None
    offloads = (zero.get(f"offload_{part}") for part in ("param", "optimizer")) if zero else ()
    if any(each and each.get("device") == "nvme" for each in offloads):
        return "DeepSpeed's offloading to NVMe, which keeps the state out of reach"
    if class_names(optimisers) & {"LayerWiseDummyOptimizer", "Lomo", "AdaLomo"}:
        return "an optimiser that steps inside the backward pass"
    return ""


def why_unsupported(*things: Any) -> str:
    """Describe a strategy or model that the monitor might harm, or return "" if there is none."""
    if any(is_a(t, "FullyShardedDataParallel") and not can_free_gathered(t) for t in things):
        return "FSDP in this version of torch, where it cannot free the gathered weights"
    return next((why for name, why in _UNSUPPORTED.items() if name in class_names(things)), "")
