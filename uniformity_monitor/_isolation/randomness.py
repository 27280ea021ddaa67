"""Seed the random number generators for the monitor's own work, and restore them afterwards."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def seed(value: int, device: torch.device) -> None:
    """Seed Python, NumPy, torch's CPU stream and that of `device`, but no other device's."""
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        _default_generator(device).graphsafe_set_state(torch.Generator(device).manual_seed(value))
    elif device.type != "cpu":
        torch.get_device_module(device.type).manual_seed(value)


def python_streams() -> object:
    """Return the state of Python's and NumPy's generators, to tell whether they were used."""
    numpy: Any = np.random.get_state(legacy=True)
    return random.getstate(), bytes(numpy[1]), numpy[2]


def all_streams(device: torch.device) -> object:
    """Return `python_streams` and the state of torch's generators for the CPU and `device`."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device.type).get_rng_state(device))
    return python_streams(), [state.numpy().tobytes() for state in states]


@contextmanager
def preserved_rng(device: torch.device) -> Iterator[None]:
    """Restore every generator that `seed` changes when the context ends."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type == "cuda":
            # Its state is swapped and never set: that would also reset cuDNN's dropout for RNNs.
            generator = _default_generator(device)
            stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state())
        elif device.type != "cpu":
            backend = torch.get_device_module(device.type)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


def _default_generator(device: torch.device) -> Any:
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


@contextmanager
def seeded_for_now(things: Iterable[Any], first: int = 0) -> Iterator[None]:
    """Seed the generators among `things`, and restore them when the context ends."""
    with ExitStack() as stack:
        for number, generator in enumerate(filter(is_generator, things), first):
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
