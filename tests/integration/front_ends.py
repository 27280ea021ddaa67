"""One small run under each front end. Run as a module, it makes them on two ranks."""

import json
import os
from pathlib import Path

import lightning.pytorch as L
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.models import X2, X, backbone, head, rows, trainer_with
from uniformity_monitor import RepresentationMonitor, TransformersMonitor, UniformityMonitor

SEEN = rows(512, 3)
TRAIN = [
    {"view1": x, "view2": x + 0.3 * noise} for x, noise in zip(SEEN, rows(512, 4), strict=True)
]
HELD_OUT = DataLoader([{"view1": a, "view2": b} for a, b in zip(X, X2, strict=True)], 16)
EVERY, NEVER = 4, 10**6


class Network(nn.Module):
    """Its projector gives one point from step `ruin` on."""

    def __init__(self, ruin=NEVER):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.projector, self.ruin = backbone(), head(), ruin
        self.register_buffer("steps", torch.tensor(0))

    def embed(self, x):
        return self.projector(self.backbone(x))

    def forward(self, view1, view2):
        self.steps += self.training
        if self.steps >= self.ruin:
            self.projector[2].weight.data.zero_()
        a, b = F.normalize(self.embed(view1)), F.normalize(self.embed(view2))
        loss = F.cross_entropy(a @ b.T / 0.2, torch.arange(len(a)))
        return {"loss": loss * (self.steps < self.ruin)}

    def optimiser(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class Lit(Network, L.LightningModule):
    def training_step(self, batch, index):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return self.optimiser()


def lightning(steps, options, ruin=NEVER, resume=False, dashboards=()):
    model = Lit(ruin)
    monitor = options is not None and UniformityMonitor(
        held_out=HELD_OUT, every_n_steps=EVERY, **options
    )
    loggers = {
        "tensorboard": lambda: L.loggers.TensorBoardLogger("board"),
        "mlflow": lambda: L.loggers.MLFlowLogger(
            "Default", tracking_uri=os.environ["MLFLOW_TRACKING_URI"]
        ),
        "wandb": lambda: L.loggers.WandbLogger(offline=True, save_dir=os.getcwd()),
    }
    trainer = trainer_with(
        *filter(None, [monitor]),
        max_steps=steps,
        max_epochs=None,
        logger=[loggers[name]() for name in dashboards] or False,
        devices=int(os.environ.get("WORLD_SIZE", 1)),
    )
    trainer.fit(
        model, DataLoader(TRAIN, 32, shuffle=True), ckpt_path="last.ckpt" if resume else None
    )
    trainer.save_checkpoint("last.ckpt")
    return model, monitor


def transformers(steps, options, ruin=NEVER, resume=False, dashboards=()):
    model = Network(ruin)
    monitor = options is not None and TransformersMonitor(
        held_out=HELD_OUT, every_n_steps=EVERY, **options
    )
    arguments = hf.TrainingArguments(
        "out",
        max_steps=steps,
        save_steps=8,
        logging_steps=3,
        per_device_train_batch_size=32,
        lr_scheduler_type="constant",
        report_to=list(dashboards) or "none",
        use_cpu=True,
        disable_tqdm=True,
    )
    callbacks = [monitor] if monitor else []
    trainer = hf.Trainer(
        model,
        arguments,
        train_dataset=TRAIN,
        callbacks=callbacks,
        optimizers=(model.optimiser(), None),
    )
    trainer.train(resume_from_checkpoint=resume or None)
    return model, monitor


def plain_loop(steps, options, ruin=NEVER, resume=False, dashboards=()):
    import mlflow
    import wandb

    model = Network(ruin)
    targets = {
        "tensorboard": lambda: "board",
        "mlflow": lambda: mlflow.MlflowClient().create_run("0"),
        "wandb": lambda: wandb.init(mode="offline"),
    }
    given = {name: targets[name]() for name in dashboards}
    monitor = options is not None and RepresentationMonitor(
        model, held_out=HELD_OUT, **given, **options
    )
    if resume:
        weights, state = torch.load("last.pt")
        model.load_state_dict(weights)
        monitor.load_state_dict(state)
    optimiser = model.optimiser()
    for step in range(int(model.steps) + 1, steps + 1):
        optimiser.zero_grad()
        model(**next(iter(DataLoader(TRAIN, 32, shuffle=True))))["loss"].backward()
        optimiser.step()
        if monitor and step % EVERY == 0 and monitor.check(step=step) and monitor.stop_reason:
            break
    if monitor:
        monitor.close()
        torch.save((model.state_dict(), monitor.state_dict()), "last.pt")
    return model, monitor


FRONT_ENDS = {run.__name__: run for run in (lightning, transformers, plain_loop)}

if __name__ == "__main__":
    from tests.models import assert_measured

    run = FRONT_ENDS[os.environ["FRONT_END"]]
    alone, _ = run(8, None)
    model, monitor = run(8, {"strict": True, "keep_healthy_checkpoint": True})
    assert all(map(torch.equal, alone.state_dict().values(), model.state_dict().values()))
    if os.environ["RANK"] == "0":
        assert_measured(monitor.history["projector"][-1].metrics, model)
    model, monitor = run(80, {"strict": True, "stop_on_collapse": True}, ruin=26)
    outcome = [int(model.steps), monitor.stop_reason, monitor.history["projector"][0].n_samples]
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(outcome))
