"""Each private name of torch that the monitor uses."""

import copy
import inspect
import multiprocessing
from collections import deque

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from tests.models import Stream, X, head
from uniformity_monitor._torch import _compat


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def sharded(module):
    return FullyShardedDataParallel(module, device_id=torch.device("cpu"))


def fabric(module):
    from lightning import Fabric

    return Fabric(accelerator="cpu").setup(module)


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    "wrap", [torch.compile, nn.DataParallel, nn.parallel.DistributedDataParallel, sharded, fabric]
)
def test_the_model_is_found_inside_its_wrapper(wrap):
    model = head()
    assert _compat.unwrapped(wrap(model)) is model


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.usefixtures("one_rank")
def test_the_names_that_wrappers_add_to_a_path():
    wrappers = [wrap(head()) for wrap in (torch.compile, checkpoint_wrapper, sharded)]
    assert {name for w in wrappers for name, _ in w.named_children()} == _compat.WRAPPED_NAMES


def test_each_way_to_compile_is_seen():
    in_place, by_method = head(), head()
    in_place.compile()
    by_method.forward = torch.compile(by_method.forward)
    assert all(map(_compat.is_compiled, [torch.compile(head()), in_place, by_method]))
    assert not _compat.is_compiled(head())
    assert _compat.compiler_is_loaded()


def test_workers_are_stopped_at_once():
    before = set(multiprocessing.active_children())
    iterator = iter(DataLoader(range(9), collate_fn=list, num_workers=1))
    assert set(multiprocessing.active_children()) > before
    _compat.stop_workers(iterator)
    assert set(multiprocessing.active_children()) <= before


def test_a_workers_death_raises_only_while_it_is_watched():
    iterator = iter(DataLoader(range(4), num_workers=1, persistent_workers=True))
    list(iterator)
    for on in (False, True, False):
        _compat.watch_workers(iterator, on=on)
    assert _compat.workers_are_alive(iterator)
    (worker,) = iterator._workers
    worker.kill()
    worker.join()
    assert not _compat.workers_are_alive(iterator)


def test_a_kernel_declares_what_it_writes_to():
    kernels = torch.ops.aten.add.Tensor, torch.ops.aten.add.out, torch.ops.aten.view.default
    assert list(map(_compat.written_arguments, kernels)) == [[], ["out"], []]


def test_a_copy_of_a_loader_has_workers_of_its_own():
    loader = DataLoader(
        range(9), 2, collate_fn=list, num_workers=1, persistent_workers=True, timeout=60
    )
    users = iter(loader)
    next(users)
    private = copy.copy(loader)
    _compat.detach_workers(private)
    assert len(list(private)) == len(loader)
    assert sum(1 for _ in iter(lambda: next(users, None), None)) == len(loader) - 1


@pytest.mark.parametrize("batch_size", [None, 7])
@pytest.mark.parametrize("dataset", [TensorDataset(X), Stream(X)], ids=["table", "stream"])
def test_a_loader_is_rebuilt_from_its_iterator(dataset, batch_size):
    loader = DataLoader(dataset, batch_size, drop_last=bool(batch_size))
    iterator = iter(loader)
    next(iterator)
    assert _compat.is_loader_iterator(iterator)
    assert not _compat.is_loader_iterator(loader)
    torch.testing.assert_close(list(_compat.loader_of_iterator(iterator)), list(loader))


def test_a_rebuilt_loader_starts_its_workers_as_the_original_does():
    options = {"num_workers": 1, "multiprocessing_context": "fork", "worker_init_fn": abs}
    rebuilt = _compat.loader_of_iterator(iter(DataLoader(range(4), **options)))
    assert (rebuilt.num_workers, rebuilt.worker_init_fn) == (1, abs)
    assert rebuilt.multiprocessing_context.get_start_method() == "fork"


def test_a_version_counter_is_put_back():
    tensor = torch.zeros(4)
    with _compat.preserved_version(tensor):
        _compat.overwrite([tensor], [torch.ones(4)])
    assert (_compat.version_of(tensor), tensor.tolist()) == (0, [1] * 4)


def test_an_uncoalesced_tensor_gives_its_components():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], check_invariants=True)
    assert [part.tolist() for part in _compat.coo_components(tensor)] == [[[1, 1]], [2, 3]]


def test_a_module_compiled_in_place_is_entered_outside_its_graph():
    module, calls = head(), []
    assert _compat.entry_point(module) == "_call_impl"
    module.compile()
    setattr(module, _compat.entry_point(module), calls.append)
    module("input")
    assert calls == ["input"]


def test_a_backward_pass_is_told_from_a_forward_one():
    seen, x = [_compat.in_backward_pass()], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(_compat.in_backward_pass()))
    x.sum().backward()
    assert seen == [False, True]


def test_only_ordinary_tensors_are_kept():
    x = torch.ones(2, 3)
    seen = [x.to_sparse(), torch.nested.nested_tensor([x], layout=torch.jagged)]
    seen = list(map(_compat.is_ordinary, [x, *seen]))
    torch.vmap(lambda row: seen.append(_compat.is_ordinary(row)) or row)(x)
    assert seen == [True, False, False, False]


def test_data_parallel_copies_a_module_by_the_method_that_is_tapped():
    assert f".{_compat.REPLICATE}()" in inspect.getsource(nn.parallel.replicate)


def test_a_container_that_torch_knows_is_told_from_other_objects():
    queue = deque([torch.ones(1)])
    assert _compat.is_pytree(queue)
    assert not _compat.is_pytree(object())


def test_a_write_raises_the_version_of_a_tensor_and_of_its_views():
    whole = torch.zeros(4)
    part, before = whole[:2], _compat.version_of(whole)
    part.add_(1)
    assert _compat.version_of(whole) > before
    assert _compat.base_of(part) is _compat.base_of(whole) is whole


def test_tracing_is_told_from_running():
    seen = [_compat.is_tracing()]
    torch.jit.trace(lambda x: seen.append(_compat.is_tracing()) or x, X, check_trace=False)
    assert seen == [False, True]


def test_a_call_by_dynamo_is_told_from_running():
    def backend(graph, _):
        seen.append(_compat.is_called_by_dynamo())
        return graph.forward

    seen = [_compat.is_called_by_dynamo()]
    torch.compile(lambda x: x + 1, backend=backend)(X)
    assert [*seen, _compat.is_called_by_dynamo()] == [False, True, False]


def test_a_mode_can_be_switched_on_and_off_inside_the_users_own():
    class Counting(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    ours, theirs = Counting(), Counting()
    with torch.device("cpu"), theirs:
        _compat.switch_mode(ours, on=True)
    X.neg()
    _compat.switch_mode(ours, on=False)
    X.neg()
    assert (ours.calls, theirs.calls) == (1, 0)


def test_a_dispatch_mode_sees_each_kernel_and_its_arguments_names():
    seen = []

    class Noting(_compat.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(_compat.argument_names(func))
            return func(*args, **(kwargs or {}))

    index = torch.tensor([0])
    with Noting():
        X.index_select(0, index)
    assert seen == [["self", "dim", "index"]]


def test_the_largest_of_each_shows_what_is_not_finite():
    tensors = [torch.tensor([1.0, v]).half() for v in (-6e4, -torch.inf, torch.nan)]
    assert str([float(each) for each in _compat.max_abs_of_each(tensors)]) == "[60000.0, inf, nan]"


def test_a_schedulers_initial_step_leaves_the_learning_rate():
    schedule = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD(head().parameters(), 1), 0.5)
    schedule.optimizer.step()
    schedule.last_epoch = -1
    for is_initial, expected in ((True, 1), (False, 0.5)):
        _compat.mark_initial_step(schedule, is_initial=is_initial)
        schedule.step()
        assert schedule.get_last_lr() == [expected]


def test_an_optimiser_takes_step_hooks_once_it_is_set_up():
    assert _compat.takes_step_hooks(torch.optim.SGD(head().parameters(), 1))
    assert not _compat.takes_step_hooks(object.__new__(torch.optim.SGD))
