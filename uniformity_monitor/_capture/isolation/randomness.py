"""Random streams: seeded for the monitor's own work, and put back for the user's."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def on_device(device: torch.device) -> Any:
    """Make it the current device, which seeding and object collectives use."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def seed(value: int, device: torch.device) -> None:
    """Seed Python, NumPy, torch's CPU stream and that of `device`, but no other device's."""
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        with on_device(device):
            torch.get_device_module(device.type).manual_seed(value)


def python_streams() -> object:
    """The state of Python's and NumPy's streams, to tell whether they have been drawn from."""
    numpy: Any = np.random.get_state(legacy=True)
    return random.getstate(), bytes(numpy[1]), numpy[2]


def all_streams(device: torch.device) -> object:
    """The same, with torch's streams for the CPU and for `device`."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device.type).get_rng_state(device))
    return python_streams(), [state.numpy().tobytes() for state in states]


@contextmanager
def preserved_rng(device: torch.device) -> Iterator[None]:
    """Put back every stream that `seed` touches."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    backend = None if device.type == "cpu" else torch.get_device_module(device.type)
    accelerator = backend.get_rng_state(device) if backend else None
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if backend:
            backend.set_rng_state(accelerator, device)


@contextmanager
def seeded_for_now(things: Iterable[Any]) -> Iterator[None]:
    """Seed the generators among `things`, and put them back afterwards."""
    with ExitStack() as stack:
        for number, generator in enumerate(filter(is_generator, things)):
            if isinstance(generator, torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(number)
            elif isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                stack.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(number).state
            elif isinstance(generator, np.random.RandomState):
                stack.callback(generator.set_state, generator.get_state(legacy=False))
                # Only its default bit generator can be seeded again.
                with suppress(TypeError):
                    generator.seed(number)
            else:
                stack.callback(generator.setstate, generator.getstate())
                generator.seed(number)
        yield


def is_generator(thing: Any) -> bool:
    return type(thing) in _GENERATORS
