"""Handle modules that skip their fused kernels under a function mode, which changes rounding."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from uniformity_monitor._torch._compat import is_compiled

FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

Around = Callable[[nn.Module, Any, list[Any]], AbstractContextManager[None]]
"""Takes a module, its arguments, and a list that receives the output before the context exits."""


@contextmanager
def around_outside_fused(model: nn.Module, around: Around) -> Iterator[None]:
    """Wrap the eval-mode calls of fused modules outside the model, such as a teacher's.

    Only global hooks reach those modules. The hooks are registered only if the model has a fused
    module too, since a teacher is a copy of the model.
    """
    own = set(model.modules())
    running: list[tuple[nn.Module, list[Any], ExitStack]] = []

    def before(module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not isinstance(module, FUSED):
            return
        if not (module.training or module in own):
            running.append((module, outputs := list[Any](), stack := ExitStack()))
            stack.enter_context(around(module, args, outputs))

    def after(module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and running and running[-1][0] is module:
            _, outputs, stack = running.pop()
            outputs.append(output)
            stack.close()

    with ExitStack() as hooks:
        if any(isinstance(each, FUSED) for each in own) and not any(map(is_compiled, own)):
            hooks.enter_context(register_module_forward_pre_hook(before))
            hooks.enter_context(register_module_forward_hook(after, always_call=True))
        yield
