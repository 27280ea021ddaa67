"""Restore the arguments that torch leaves out when it passes a call to a function mode."""

from types import FrameType
from typing import Any

from torch.overrides import handle_torch_function


def with_dropped_arguments(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None
) -> dict[str, Any]:
    """Return `kwargs` with the arguments that only the function's own frame still holds.

    For example, `F.l1_loss` does not pass on its `weight`. `caller` is the mode's calling frame.
    """
    code = getattr(function, "__code__", None)
    frame = caller.f_back if caller and caller.f_code is handle_torch_function.__code__ else None
    if code is None or frame is None or frame.f_code is not code:
        return kwargs
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    missing = defaults.keys() - positional[: len(args)] - kwargs.keys()
    given = frame.f_locals if missing else {}
    return kwargs | {name: given[name] for name in missing if given[name] is not defaults[name]}
