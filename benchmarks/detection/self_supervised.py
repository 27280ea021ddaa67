"""Self-supervised training on two obscured views of each image."""

from torch import Tensor

from benchmarks.detection import probe
from benchmarks.detection.data import SIDE, garments, obscure
from benchmarks.detection.methods import Learner
from benchmarks.detection.run import Run
from benchmarks.detection.task import HELD_OUT_ROWS, Task, batches, group_option


def task(run: Run) -> Task:
    training, watched, unseen = garments()
    model = Learner(run, SIDE)
    model.remove_unused_parts()
    # With little noise, many more directions tell the images apart.
    batch_size, noise = (160, 0.02) if run.high_rank else (96, 0.1)
    watched = watched[:HELD_OUT_ROWS]
    views = [obscure(watched.inputs, noise=noise) for _ in range(run.views)]
    probed = obscure(unseen.inputs, noise=noise)

    def loss(step: int) -> Tensor:
        images, fault = training.draw(batch_size).inputs, run.fault_at(step)
        others = images.roll(1, 0) if fault == "mispaired" else images
        strength = 1 + run.harder_views * min(max(8 * step / run.steps - 4, 0), 2)
        return model.loss(obscure(images, strength, noise), obscure(others, strength, noise), fault)

    return Task(
        model,
        batches(*views, *[watched.labels] * run.labels),
        loss,
        lambda: probe.accuracy(model.backbone(probed), unseen.labels),
        monitor_options=group_option(run),
    )
