"""MLflow's conventions for the files of stepped images."""

import random
import re

import mlflow
import numpy as np
import pytest
from PIL import Image

from uniformity_monitor._sinks._compat import log_stepped_image

PICTURE = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "name"),
    [
        ("2.22.0", r"a-b%step%7%timestamp%\d+%[g-z][\w-]+\.png"),
        (mlflow.__version__, r"a.b.step.7.timestamp.\d+.+\.png"),
    ],
)
def test_an_image_is_stored_for_the_grid_without_a_draw(release, name, tmp_path, monkeypatch):
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    run_id = client.create_run(client.create_experiment("tests", tmp_path.as_uri())).info.run_id
    monkeypatch.setattr(mlflow, "__version__", release)
    before = random.getstate()
    log_stepped_image(client, run_id, PICTURE, "a/b", 7)
    assert random.getstate() == before

    folder = tmp_path / run_id / "artifacts" / "images"
    (picture,), (thumbnail,) = folder.glob("*.png"), folder.glob("*compressed.webp")
    assert re.fullmatch(name, picture.name)
    assert thumbnail.name.startswith(picture.stem)
    np.testing.assert_array_equal(Image.open(picture), PICTURE)
    assert client.get_run(run_id).data.tags["mlflow.loggedImages"] == "True"
