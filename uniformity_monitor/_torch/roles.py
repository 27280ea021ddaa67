"""Guess what a module is for from its name and its parameters."""

import re

from torch import nn

from uniformity_monitor._torch._compat import WRAPPED_NAMES

PROJECTOR = frozenset({"projector", "projection", "proj", "projhead", "expander"})
ENCODER = frozenset({"backbone", "encoder", "enc", "trunk", "body"})
BACKBONE = ENCODER | frozenset(
    {"features", "extractor", "resnet", "vit", "convnet", "cnn", "net", "network", "base", "model"}
)
TOWER = frozenset({"tower", "branch"})
WHOLE_SAMPLE = frozenset({"global", "cls", "dino"})
PART_OF_A_SAMPLE = frozenset({"local", "dense", "patch", "pixel", "token", "ibot"})
PROMPT = frozenset({"prompt", "prefix"})
"""Words for modules that are tuned in place of a network, and that embed no sample."""
BRIDGE = frozenset({"neck", "pool", "pooler", "pooling", "avgpool", "gap", "flatten", "norm"})
AFTER_PROJECTOR = frozenset({"predictor", "prediction", "pred", "prototypes"})
ONLINE = frozenset({"online", "student", "anchor", "query", "q", "context"})
TEACHER = frozenset({"teacher", "momentum", "target", "ema", "key", "k", "m", "averaged"})
SUPERVISED = frozenset({"classifier", "classification", "probe", "linear", "eval", "decoder"})
INSIDE_A_BACKBONE = frozenset(
    {"attn", "attention", "embed", "embeddings", "patch", "block", "blocks", "layer", "layers"}
    | {"backbone", "trunk"}
)
KNOWN = PROJECTOR | BACKBONE | AFTER_PROJECTOR | TEACHER | SUPERVISED | {"head"}


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by the paths that their author gave them, ignoring later wrappers."""
    modules: dict[str, nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        modules.setdefault(unwrapped_path(path), module)
    return modules


def unwrapped_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPED_NAMES)


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def ancestor_paths(path: str) -> list[str]:
    """Return the paths from the model's child that holds the module down to the module itself."""
    parts = path.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def children(modules: dict[str, nn.Module], path: str) -> list[str]:
    return [other for other in modules if other and parent(other) == path]


def words(path: str) -> frozenset[str]:
    """Return the lower-case words of a dotted, snake_case or camelCase name."""
    return frozenset(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path))


def own_words(path: str) -> frozenset[str]:
    return words(path.rpartition(".")[2])


def head_name_score(path: str) -> int:
    """Return 3 for a projector's name, 2 for `head`, 1 for a bare `proj`, and otherwise 0."""
    own = own_words(path)
    if own & (SUPERVISED | {"input", "lm", "mlm"}) or words(path) & (AFTER_PROJECTOR | {"decoder"}):
        return 0
    if own & PROJECTOR and (own - {"proj"}) & (PROJECTOR | {"head"}):
        return 3
    return 2 if "head" in own else int("proj" in own)


def has_parameters(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def is_frozen(module: nn.Module) -> bool:
    """Return whether the module has parameters and trains none. Under FSDP it may show none."""
    return has_parameters(module) and not any(p.requires_grad for p in module.parameters())


def is_trained(modules: dict[str, nn.Module], path: str) -> bool:
    """Return whether the module looks trainable. In a wholly frozen model, any module could be."""
    frozen = is_frozen(modules[path]) and not is_frozen(modules[""])
    return not frozen and not words(path) & TEACHER


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def is_within(path: str, outer: str) -> bool:
    """Return whether `path` is `outer` or one of its submodules."""
    return not outer or f"{path}.".startswith(f"{outer}.")
