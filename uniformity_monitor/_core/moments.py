"""Points in training."""

from typing import Any


def moment(epoch: int | None, step: int | None) -> str:
    """Return a point in training as text, such as "epoch 3 (step 16)"."""
    if epoch is None:
        return "this check" if step is None else f"step {step}"
    return f"epoch {epoch}" if step is None else f"epoch {epoch} (step {step})"


def is_dated(entry: Any) -> bool:
    """Return whether a Report or Alert comes from training, not from an evaluation outside it."""
    return (entry.epoch, entry.step) != (None, None)


def order(epoch: int | None, step: int | None) -> tuple[int, int]:
    """Return a key that sorts points in training."""
    return step or 0, epoch or 0
