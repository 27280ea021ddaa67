"""Every use of MLflow's private conventions. tests/sinks/test_compat.py has a test for each."""

from __future__ import annotations

import time
import uuid
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow import MlflowClient

_THUMBNAIL = (256, 256)


def log_stepped_image(client: MlflowClient, run_id: str, picture: Any, key: str, step: int) -> None:
    """Do what `log_image(key=, step=)` does, without drawing from Python's global `random`.

    MLflow before 3.11 may name the file with such a draw, which would change the user's
    augmentations. Its files are written here, under the names that its image grid reads.
    """
    import mlflow
    from PIL import Image

    if tuple(map(int, mlflow.__version__.split(".")[:2])) >= (3, 11):
        client.log_image(run_id, picture, key=key, step=step, synchronous=True)
        return
    # Those releases replace a slash with #, at which their own page cuts the picture's URL.
    # A name that went on with two hexadecimal digits would be read as an escape in a URL.
    when = f"step%{step}%timestamp%{time.time_ns() // 1_000_000}%z{uuid.uuid4()}"
    stem, image = f"images/{key.replace('/', '-')}%{when}", Image.fromarray(picture)
    client.log_image(run_id, image, f"{stem}.png")
    image.thumbnail(_THUMBNAIL)
    client.log_image(run_id, image, f"{stem}%compressed.webp")
    client.set_tag(run_id, "mlflow.loggedImages", True, synchronous=True)
