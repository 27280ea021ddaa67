"""Two views that differ only by dropout, as in SimCSE."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from uniformity_monitor._torch.roles import words

DROPOUT = "dropout"

# Attention drops its weights inside a fused kernel, by its own flag.
_DROPPING = {"dropout", "drop", "attention"}


@contextmanager
def dropping(model: nn.Module) -> Iterator[None]:
    """Dropout alone is on, so that BatchNorm and the model's own branches stay in eval mode."""
    with ExitStack() as stack:
        for module in model.modules():
            if words(type(module).__name__) & _DROPPING and module is not model:
                stack.callback(setattr, module, "training", module.training)
                module.training = True
        yield
