"""What the monitor costs in a run. Its hooks are timed, since whole runs differ by more."""

import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed.tools import finish_background_work, gaussian, in_turns, now, seconds, table
from uniformity_monitor import RepresentationMonitor, UniformityMonitor
from uniformity_monitor._adapters.arguments import parse_settings
from uniformity_monitor._embed.traced import TracedStep
from uniformity_monitor._locate.signature import signature_of
from uniformity_monitor._locate.tracer import Tracer
from uniformity_monitor.losses import AlignmentUniformityLoss

_BATCH, _EPOCH, _PAIRS = 256, 50_000, 100_000


class Times(defaultdict[str, list[float]]):
    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        """It waits for the background work, so that drawing and writing count in full."""
        start = now()
        yield
        finish_background_work()
        self[name].append(now() - start)


class ResNet(L.LightningModule):
    def __init__(self) -> None:
        from torchvision.models import resnet18

        super().__init__()
        self.backbone = resnet18()
        self.backbone.fc = nn.Identity()
        self.projector = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 128))
        self.loss = AlignmentUniformityLoss()

    def forward(self, x: Tensor) -> Tensor:
        return self.projector(self.backbone(x))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.loss(self(batch[0]), self(batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def epoch(device: torch.device) -> None:
    times, model = Times(list), ResNet()
    images = gaussian(2048, 3 * 32 * 32, torch.device("cpu")).view(-1, 3, 32, 32)
    loader = DataLoader(TensorDataset(images, images.flip(3), torch.arange(2048) % 10), _BATCH)

    @torch.no_grad()
    def forward_passes() -> None:
        model.eval()
        for *views, _ in loader:
            for view in views:
                model(view.to(device))
        model.train()

    class Timed(UniformityMonitor):
        def on_train_batch_start(self, *args: Any) -> None:
            with times.of("hooks"):
                super().on_train_batch_start(*args)
            self.started = now()

        def on_train_batch_end(self, *args: Any) -> None:
            times["step"].append(now() - self.started)
            with times.of("hooks"):
                super().on_train_batch_end(*args)

        def on_train_epoch_end(self, *args: Any) -> None:
            before = len(self.alerts)
            with times.of("check"):
                super().on_train_epoch_end(*args)
            if len(self.alerts) > before:
                times["diagnosis"].append(times["check"].pop())
            times["floor"].append(seconds(forward_passes, most=1))

    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            max_epochs=6,
            limit_train_batches=4,
            accelerator=device.type,
            devices=1,
            callbacks=[Timed(held_out=loader, strict=True)],
            logger=TensorBoardLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, loader)
    step, floor = statistics.median(times["step"]), statistics.median(times["floor"])
    costs = {
        "Once: the baseline, and verifying the route": sum(times["hooks"][:2], times["step"][0])
        - step,
        "The first check, with all four pictures": times["check"][0],
        "A later check, with the spectrum": statistics.median(times["check"][1:]),
    }
    if times["diagnosis"]:
        costs["A check that raises an alert, and diagnoses it"] = statistics.median(
            times["diagnosis"]
        )
    length = step * _EPOCH / _BATCH
    rows = (
        [name, f"{cost:.1f} s", f"**{cost / floor:.2f}×**", f"**{cost / length:.2%}**"]
        for name, cost in costs.items()
    )
    header = f"What | Time | To the forward passes, {floor:.1f} s | Of an epoch, {length:.0f} s"
    table("ResNet-18, with 50,000 samples in two views", header, rows)
    starts, ends = (statistics.median(times["hooks"][first::2]) for first in (0, 1))
    print(f"\nBetween checks, the hooks of a step take {(starts + ends) * 1e3:.1f} ms.")


def tracing(device: torch.device) -> None:
    """What tracing adds does not depend on the batch, so it is timed on a small one."""
    times, model = Times(list), ResNet()
    images = gaussian(16, 3 * 32 * 32, torch.device("cpu")).view(-1, 3, 32, 32).to(device)
    batch, settings = [images[:8], images[8:]], parse_settings({})
    large = [view.repeat(_BATCH // 8, 1, 1, 1) for view in batch]

    def step(views: list[Tensor] = batch) -> None:
        model.training_step(views, 0).backward()

    def traced_step() -> None:
        tracer = Tracer(model, batch)
        step()
        trace = tracer.stop().trace
        signature_of(trace, settings, TracedStep())
        times["operations"].append(len(trace.nodes) + len(trace.calls))

    model.to(device)
    traced, plain = in_turns([traced_step, step], budget=15)
    added, length = traced - plain, seconds(lambda: step(large), most=3) * _EPOCH / _BATCH
    row = [f"{times['operations'][0]}", f"{added * 1e3:.0f} ms", f"{length:.0f} s"]
    header = "Operations and calls | Tracing and comparing a step | An epoch | Share"
    table("Tracing ResNet-18 again", header, [[*row, f"**{added / length:.3%}**"]])


def many_weights(device: torch.device) -> None:
    """All weights and little work, so that whatever a check does beside the model shows."""
    x = gaussian(2048, 768, torch.device("cpu"))
    data = TensorDataset(
        x, x + 0.1 * gaussian(2048, 768, x.device, seed=1), torch.arange(2048) % 10
    )

    def row(size: int) -> list[str]:
        model = nn.Sequential(*(nn.Linear(768, 768) for _ in range(25))).to(device)
        for layer in model:
            nn.init.orthogonal_(layer.weight)
        loader = DataLoader(data, size)

        @torch.no_grad()
        def forward_passes() -> None:
            for *views, _ in loader:
                for view in views:
                    model(view.to(device))

        with RepresentationMonitor(model, held_out=loader, strict=True) as monitor:
            torch.pdist(model(x[:size].to(device))).mean().backward()
            check, floor = in_turns([monitor.check, forward_passes], budget=20)
        return [f"{size}", f"{check:.2f} s", f"{floor:.2f} s", f"**{check / floor:.2f}×**"]

    header = "Batch | A later check | Its forward passes | Ratio"
    table("25 linear layers of 768", header, map(row, (8, 64, 256)))


def finetune(device: torch.device) -> None:
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    from examples.finetune import MODEL, NOUNS, definitions
    from uniformity_monitor import TransformersMonitor

    times, ends = Times(list), []

    class Timed(TransformersMonitor):
        def on_train_begin(self, *args: Any, **named: Any) -> None:
            with times.of("start"):
                super().on_train_begin(*args, **named)
            ends.append(now())

        def on_step_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
            with times.of("end"):
                super().on_step_end(args, state, control, **named)
            ends.append(now())
            control.should_training_stop |= len(self.history.get("projector", ())) == 2

    pairs, batch = definitions(NOUNS, 20_000), 32
    steps, model = _PAIRS // batch, st.SentenceTransformer(MODEL, device=str(device))
    with tempfile.TemporaryDirectory() as folder:
        options = {"report_to": "tensorboard", "save_strategy": "no", "disable_tqdm": True}
        arguments = st.SentenceTransformerTrainingArguments(
            folder, per_device_train_batch_size=batch, max_steps=steps, **options
        )
        data = pairs.train_test_split(2048, seed=0)
        loss, monitor = MultipleNegativesRankingLoss(model), Timed(strict=True)
        st.SentenceTransformerTrainer(
            model, arguments, data["train"], data["test"], loss, callbacks=[monitor]
        ).train()
    reports = monitor.history["projector"]
    own = [b - a - hook for (a, b), hook in zip(pairwise(ends), times["end"], strict=True)]
    step, count = statistics.mean(own[1:]), -(-steps // reports[0].step)
    check = statistics.mean(times["end"][report.step - 1] for report in reports)
    start = times["start"][0] + own[0] - step
    row = [f"{steps:,} of {step:.2f} s", f"{count} of {check:.1f} s", f"{reports[0].n_samples}"]
    row += [f"{start:.1f} s", f"**{(start + count * check) / (steps * step):.1%}**"]
    header = "Steps | Checks | Pairs in a check | Baseline and verifying | Share of the run"
    table("MiniLM on 100,000 pairs, with the defaults", header, [row])
