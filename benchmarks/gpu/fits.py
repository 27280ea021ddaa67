"""Short runs that a GPU could break where a CPU does not. Each is made again unwatched."""

import importlib.util
import tempfile
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.gpu.models import Recommender, Recurrent, SimCLR, views
from uniformity_monitor import RepresentationMonitor, UniformityMonitor

_QUIET = {
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def in_precision(precision: str, device: torch.device) -> str:
    return _in_lightning(SimCLR, _images(), device, lambda: {"precision": precision})


def overflowing_first_step(device: torch.device) -> str:
    def options() -> dict[str, Any]:
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**40, backoff_factor=2.0**-16)
        return {"plugins": [MixedPrecision("16-mixed", device.type, scaler)]}

    return _in_lightning(SimCLR, _images(), device, options)


def two_towers(device: torch.device) -> str:
    """Either table is too small for the other's ids, so a wrong guess would index out of range."""
    draw = torch.Generator().manual_seed(0)
    ids = [torch.randint(size, (128,), generator=draw) for size in Recommender.SIZES]
    data = DataLoader(TensorDataset(*ids[::-1]), 16)
    return _in_lightning(Recommender, data, device, dict, pair=("user", "item"))


def ranks_on_gloo(device: torch.device) -> str:
    """Two processes that share the one device."""

    def options() -> dict[str, Any]:
        first = torch.device("cuda", 0) if device.type == "cuda" else device
        strategy = DDPStrategy(
            parallel_devices=[first] * 2, process_group_backend="gloo", start_method="spawn"
        )
        return {"strategy": strategy, "devices": "auto"}

    return _in_lightning(SimCLR, _images(), device, options)


def ranks_on_nccl(device: torch.device) -> str:
    ranks = torch.cuda.device_count() if device.type == "cuda" else 0
    if ranks < 2:
        return "not run: it needs two GPUs"
    options = {"devices": ranks, "strategy": "ddp_spawn"}
    return f"{_in_lightning(SimCLR, _images(), device, lambda: options)}, on {ranks} GPUs"


def lstm_with_dropout(device: torch.device) -> str:
    """cuDNN keeps a dropout state of its own, and packing wants its lengths on the host."""
    draw = torch.Generator().manual_seed(0)
    x, lengths = torch.randn(96, 9, 6, generator=draw), torch.randint(2, 10, (96,), generator=draw)
    loader = DataLoader(TensorDataset(x, lengths), 16)

    def train(is_watched: bool) -> tuple[nn.Module, Any]:
        model = Recurrent().to(device)
        monitor = is_watched and RepresentationMonitor(model, held_out=loader, strict=True)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(3):
            for steps, own_lengths in loader:
                optimiser.zero_grad()
                torch.pdist(model(steps.to(device), own_lengths)).neg().exp().mean().backward()
                optimiser.step()
            if monitor:
                monitor.check(epoch)
        return model, monitor

    return _compared(train)


def long_texts(device: torch.device) -> str:
    """More tokens than the model is wide, so that a token's place is no valid feature."""
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        return "not run: it needs transformers and accelerate"
    import transformers as hf

    from uniformity_monitor import TransformersMonitor

    ids = torch.randint(1, 99, (32, 512), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": index % 3} for index, row in enumerate(ids)]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=99, num_hidden_layers=1, num_labels=3, **sizes)

    class OnOneDevice(hf.TrainingArguments):
        @property
        def n_gpu(self) -> int:
            # With several GPUs in sight, the Trainer would wrap the model in DataParallel.
            return min(super().n_gpu, 1)

    def train(is_watched: bool) -> tuple[nn.Module, Any]:
        model, monitor = hf.BertForSequenceClassification(config), TransformersMonitor(strict=True)
        with tempfile.TemporaryDirectory() as folder:
            arguments = OnOneDevice(
                folder,
                max_steps=3,
                use_cpu=device.type == "cpu",
                full_determinism=True,
                report_to="none",
                save_strategy="no",
                disable_tqdm=True,
            )
            hf.Trainer(model, arguments, None, data, data, callbacks=[monitor] * is_watched).train()
        return model, monitor

    return _compared(train)


def _images() -> DataLoader[Any]:
    ((x, x2),) = views(128, 32, 128)
    return DataLoader(TensorDataset(x, x2), 16)


def _in_lightning(
    make: Callable[[], L.LightningModule],
    data: DataLoader[Any],
    device: torch.device,
    options: Callable[[], dict[str, Any]],
    **settings: Any,
) -> str:
    def train(is_watched: bool) -> tuple[nn.Module, Any]:
        model = make()
        monitor = UniformityMonitor(
            held_out=data, every_n_steps=2, strict=True, jsonl=False, **settings
        )
        L.Trainer(
            accelerator=device.type,
            max_epochs=2,
            callbacks=[monitor] * is_watched,
            logger=False,
            deterministic=True,
            **{"devices": 1} | _QUIET | options(),
        ).fit(model, data)
        return model, monitor

    return _compared(train)


def _compared(train: Callable[[bool], tuple[nn.Module, Any]]) -> str:
    weights = []
    for is_watched in (False, True):
        L.seed_everything(0, verbose=False)
        model, monitor = train(is_watched)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    if set(monitor.verified.values()) != {True}:
        raise RuntimeError(f"The route was not verified: {monitor.verified}, {monitor.alerts}")
    return f"bit-identical and verified through {max(map(len, monitor.history.values()))} checks"
