"""Describe a route as a line of Python, for people to read."""

from collections.abc import Sequence
from typing import Any

from uniformity_monitor._embed.route_steps import (
    USERS_FORWARD,
    ModuleCall,
    Slot,
    Step,
    TorchCall,
)
from uniformity_monitor._torch.containers import last_key
from uniformity_monitor._torch.hooks import CALL

_MAX_LENGTH = 120
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "matmul": "@"}


def slot_texts(steps: Sequence[Step], given: dict[int, str], users_forward: str) -> dict[int, str]:
    """Return the Python that computes each slot, starting from the texts that are `given`."""
    texts = dict(given)
    for step in steps:
        if isinstance(step, TorchCall):
            text = _torch_call(step, texts)
            texts |= {number: _short(text + key) for number, key in step.results.items()}
            continue
        text = users_forward if step.method == USERS_FORWARD else _call(step, texts)
        for number, address in step.results.items():
            is_returned = (address.path, address.side) == (step.path, "output")
            texts[number] = _short(text + address.key * is_returned)
    return texts


def _call(step: ModuleCall, texts: dict[int, str]) -> str:
    name = step.path or "model"
    if step.method != CALL:
        name = f"{step.path}.{step.method}".lstrip(".")
    args, kwargs = step.arguments
    given = [_argument(each, texts) for each in args]
    spread = [key for key, each in kwargs.items() if key == last_key(_argument(each, texts))]
    given += ["**x"] if spread else []
    named = {k: each for k, each in kwargs.items() if isinstance(each, Slot) and k not in spread}
    given += [f"{key}={_argument(each, texts)}" for key, each in named.items()]
    while given and given[-1] == "None":
        given.pop()
    return f"{name}({', '.join(given)})"


def _torch_call(step: TorchCall, texts: dict[int, str]) -> str:
    args, kwargs = step.arguments
    given = [_argument(each, texts) for each in args]
    if step.name.startswith("("):
        return given[0]
    if step.name in _OPERATORS and len(given) == 2:
        order = -1 if step.function.__name__.startswith("__r") else 1
        return f"({f' {_OPERATORS[step.name]} '.join(given[::order])})"
    if step.name == "getitem":
        return f"{given[0]}[{given[1].strip('()')}]"
    given += [f"dim={kwargs['dim']}"] if "dim" in kwargs else []
    if args and isinstance(args[0], Slot):
        return f"{given[0]}.{step.name}({', '.join(given[1:])})"
    return f"{step.name}({', '.join(given)})"


def _argument(part: Any, texts: dict[int, str]) -> str:
    if isinstance(part, Slot):
        return texts.get(part.number, "…") if part.plus is None else "n"
    if isinstance(part, slice):
        return ":".join(
            "" if end is None else _argument(end, texts) for end in (part.start, part.stop)
        )
    if isinstance(part, list | tuple):
        return _short(f"({', '.join(_argument(each, texts) for each in part)})")
    if isinstance(part, dict):
        return "x" if any(_argument(p, texts).startswith("x[") for p in part.values()) else "…"
    return f"{part:g}" if isinstance(part, float) else str(part) if _is_plain(part) else "…"


def _is_plain(part: Any) -> bool:
    return part is None or isinstance(part, int)


def _short(text: str) -> str:
    half = _MAX_LENGTH // 2
    return text if len(text) <= _MAX_LENGTH else f"{text[:half]} … {text[-half:]}"
