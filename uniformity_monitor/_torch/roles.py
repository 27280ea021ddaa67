"""What a module is for, as far as its name and its parameters tell."""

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
"""What is tuned in place of a network, and embeds no sample."""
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
    """Modules by the path their author gave them, whatever has wrapped them since."""
    modules: dict[str, nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        modules.setdefault(plain_path(path), module)
    return modules


def plain_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPED_NAMES)


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def owners(path: str) -> list[str]:
    """From the outermost module that holds it, below the model, down to itself."""
    parts = path.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def children(modules: dict[str, nn.Module], path: str) -> list[str]:
    return [other for other in modules if other and parent(other) == path]


def words(path: str) -> frozenset[str]:
    """The lower-case words of a dotted, snake_case or camelCase name."""
    return frozenset(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path))


def own_words(path: str) -> frozenset[str]:
    return words(path.rpartition(".")[2])


def head_likeness(path: str) -> int:
    """3 for a projector's name, 2 for `head`, 1 for a bare `proj`, and 0 for anything else."""
    own = own_words(path)
    if own & (SUPERVISED | {"input", "lm", "mlm"}) or words(path) & (AFTER_PROJECTOR | {"decoder"}):
        return 0
    if own & PROJECTOR and (own - {"proj"}) & (PROJECTOR | {"head"}):
        return 3
    return 2 if "head" in own else int("proj" in own)


def has_parameters(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def is_frozen(module: nn.Module) -> bool:
    """Whether it has parameters and trains none. Under FSDP it may seem to have none."""
    return has_parameters(module) and not any(p.requires_grad for p in module.parameters())


def is_trained(modules: dict[str, nn.Module], path: str) -> bool:
    """Whether it looks like a part that the optimiser moves. In a frozen model, any could be."""
    frozen = is_frozen(modules[path]) and not is_frozen(modules[""])
    return not frozen and not words(path) & TEACHER


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def is_within(path: str, outer: str) -> bool:
    """Whether `path` is `outer` or one of its parts."""
    return not outer or f"{path}.".startswith(f"{outer}.")
