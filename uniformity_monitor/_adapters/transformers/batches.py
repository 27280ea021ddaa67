"""Choose the data that a check measures: held-out, evaluation or training samples."""

import copy
from collections.abc import Callable, Mapping, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from uniformity_monitor._adapters.held_out import loader_set
from uniformity_monitor._adapters.transformers import _compat
from uniformity_monitor._adapters.transformers.collators import (
    Tokeniser,
    WithGroups,
    tokenizer_of,
)
from uniformity_monitor._adapters.transformers.sentences import (
    DATASET_NAME,
    LABEL_COLUMNS,
    Row,
    as_row,
    first_item,
    has_negatives,
    input_columns,
    is_a_table,
    is_default_views,
    is_text,
    label_column,
    matching_scores,
    trains_sentences,
)
from uniformity_monitor._core.console import Console
from uniformity_monitor._core.errors import SetupError
from uniformity_monitor._data.batch import GROUPS_KEY, Reader
from uniformity_monitor._data.loaders import first_items, sample_positions
from uniformity_monitor._data.views import main_tensor
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._isolation.randomness import preserved_rng, seed
from uniformity_monitor._sets.eval_set import EvalSet
from uniformity_monitor._sets.loader_set import LoaderSet
from uniformity_monitor._settings import Settings
from uniformity_monitor._torch.containers import leaves
from uniformity_monitor._torch.sharding import is_a

_TRAINING = "the training set, logged under _train keys. Set eval_dataset for held-out values"
_FEWEST_IN_A_BATCH = 2
_AXES_OF_AN_IMAGE = 3

_MakeSet = Callable[..., LoaderSet]
"""`loader_set`, with the label and the name filled in."""


def sets_for(
    runner: Runner, trainer: Any, console: Console, evaluated: Any = None
) -> list[EvalSet]:
    """Return the sets to measure. `evaluated` is the dataset of an evaluation outside training."""
    data_by_name, origin = _choose_datasets(runner.settings.held_out, trainer, evaluated)
    is_given = runner.settings.held_out is not None
    sets: list[EvalSet] = []
    for name, data in data_by_name.items():
        label = f"{origin.rstrip('=')}[{name!r}]" if name else origin
        make = partial(
            loader_set, label=label, runner=runner, name=name, is_training_data=origin == _TRAINING
        )
        try:
            with preserved_rng(runner.device):
                seed(0, runner.device)
                sets.append(_set_of(runner.settings, trainer, data, make))
        except Exception as error:
            if is_given or not sets:
                raise
            console.say(f"{label} cannot be read, and is left out. {type(error).__name__}: {error}")
    if evaluated is not None and isinstance(trainer.eval_dataset, Mapping) and not is_given:
        # The Trainer evaluates its sets one at a time, and only some may have groups.
        sets[0].reader.allow_missing("groups", "labels")
    return sets


def holds_pairs(settings: Settings, trainer: Any) -> bool:
    """Return whether each sample of the first set to be measured has two or more texts."""

    def are_pairs(data: Any) -> bool:
        if not is_a_table(data):
            return False
        first = first_item(data)
        return is_text(first) and len({*input_columns(as_row(first, {}))} - {settings.groups}) > 1

    return are_pairs(next(iter(_choose_datasets(settings.held_out, trainer, None)[0].values())))


def _choose_datasets(held_out: Any, trainer: Any, evaluated: Any) -> tuple[dict[str, Any], str]:
    """Return the datasets by name, and a description of where they come from."""
    options = {
        "held_out=": held_out,
        "the evaluated dataset": evaluated,
        "eval_dataset": trainer.eval_dataset,
        _TRAINING: trainer.train_dataset,
    }
    origin, data = next(((k, v) for k, v in options.items() if v is not None), ("", None))
    if data is None:
        message = "The Trainer has no dataset. Set held_out= to a DataLoader or a Dataset."
        raise SetupError(message, about=["held_out"])
    if not isinstance(data, Mapping):
        return {"": data}, origin
    if origin == _TRAINING:
        return {"": next(iter(data.values()))}, origin
    return {str(key): each for key, each in data.items()}, origin


def _set_of(settings: Settings, trainer: Any, data: Any, make: _MakeSet) -> LoaderSet:
    given = settings.held_out is not None
    if isinstance(data, DataLoader) or (isinstance(data, Sized) and not len(data)):
        return make(data)
    # A collator may make its random generator at its first call.
    collator = copy.copy(trainer.data_collator)
    first = first_item(data) if is_a_table(data) else None
    # A table of `datasets` holds samples, whatever their shape.
    may_hold_batches = not isinstance(data, Dataset) and not hasattr(data, "column_names")
    if given and may_hold_batches and _is_a_batch(first, trainer):
        return make(data)
    column = settings.groups
    if isinstance(first, Mapping):
        first = {key: value for key, value in first.items() if key != column}
    if trains_sentences(trainer) or (given and is_text(first)):
        return _set_of_texts(settings, trainer, data, collator, make)
    if isinstance(column, str):
        collator = WithGroups(_compat.removing_unused_columns(trainer, collator), column)
    else:
        data, collator = _compat.without_unused_columns(trainer, data, collator)
    return _batched(trainer, data, collator, make)


def _batched(trainer: Any, data: Any, collator: Callable[..., Any], make: _MakeSet) -> LoaderSet:
    """Return a set with training's batch size, or less if the first step runs fewer at once."""
    args = trainer.args
    size = max(args.per_device_eval_batch_size, args.per_device_train_batch_size)
    workers = 0 if isinstance(data, list) else args.dataloader_num_workers
    # Older versions of transformers have no such argument.
    start_method = getattr(args, "dataloader_multiprocessing_context", None)
    loader = DataLoader(
        data,
        max(size, _FEWEST_IN_A_BATCH),
        collate_fn=collator,
        num_workers=workers,
        persistent_workers=bool(workers) and args.dataloader_persistent_workers,
        multiprocessing_context=start_method if workers else None,
    )
    return make(loader, evaluated_rows=args.per_device_eval_batch_size)


def _is_a_batch(item: Any, trainer: Any) -> bool:
    """Return whether an item of `held_out=` has been collated already."""
    main = main_tensor(item)
    if item is None or main is None:
        return item is None
    if not isinstance(item, Mapping) or trains_sentences(trainer):
        return True
    sizes = {len(tensor) if tensor.ndim else 0 for tensor in leaves(item)}
    return len(sizes) == 1 and main.ndim > _axes_of_a_sample(item, trainer)


def _axes_of_a_sample(item: Mapping[str, Any], trainer: Any) -> int:
    """Return the number of axes of a training sample, or the usual number if that is unknown."""
    data = trainer.train_dataset
    has_rows = is_a_table(data) and isinstance(data, Sized) and len(data) > 0
    sample = main_tensor(data[0]) if has_rows else None
    if sample is not None:
        return sample.ndim
    return _AXES_OF_AN_IMAGE if "pixel_values" in item else 1


def _set_of_texts(
    settings: Settings, trainer: Any, data: Any, collator: Callable[..., Any], make: _MakeSet
) -> LoaderSet:
    chosen_by_user = not is_default_views(settings.views)
    budget, like = settings.max_samples, _training_row(trainer)
    if isinstance(data, IterableDataset) or not isinstance(data, Sized):
        items = first_items(data, budget)
        places = list(range(len(items)))
    else:
        table: Any = data
        places = sample_positions(len(data), budget)
        items = [table[index] for index in places]
    column = settings.groups
    rows = [as_row(item, like) for item in items]
    # The column of groups is not a text to embed, so it is removed and added back at the end.
    groups = (
        [row.get(column) for row in rows] if isinstance(column, str) and column in rows[0] else []
    )
    if column not in (*LABEL_COLUMNS, DATASET_NAME):
        rows = [{key: value for key, value in row.items() if key != column} for row in rows]
    given = settings.held_out is not None
    if given and not set(input_columns(rows[0])) & _mapped_columns(collator):
        rows = [_renamed(row, like) for row in rows]
    if not trains_sentences(trainer):
        collator = Tokeniser(tokenizer_of(trainer))
        rows = [
            {k: v for k, v in row.items() if isinstance(v, str) or k == label_column(row)}
            for row in rows
        ]
    label, columns = label_column(rows[0]), input_columns(rows[0])
    classes = getattr((getattr(data, "features", None) or {}).get(label), "names", None)
    loss = getattr(trainer, "loss", None)
    loss = loss.get(rows[0].get(DATASET_NAME)) if isinstance(loss, Mapping) else loss
    by_softmax = isinstance(loss, nn.Module) and any(is_a(m, "SoftmaxLoss") for m in loss.modules())
    matches = len(columns) == 1 or matching_scores(rows, classes, by_softmax=by_softmax)
    negatives = bool(matches) and not chosen_by_user and has_negatives(rows[0], settings)
    kept = 2 if matches or settings.pair else 1
    dropped = [] if chosen_by_user or negatives else columns[kept:]
    rows = [{key: value for key, value in row.items() if key not in dropped} for row in rows]
    if groups:
        rows = [{**row, GROUPS_KEY: group} for row, group in zip(rows, groups, strict=True)]
        collator = WithGroups(collator, GROUPS_KEY)
    # Texts of similar length need little padding, which is most of the cost of short texts.
    lengths = [sum(len(row[c]) for c in columns if isinstance(row.get(c), str)) for row in rows]
    order = sorted(range(len(rows)), key=lambda index: -lengths[index])
    if not matches and settings.pair:
        matches = partial(torch.zeros_like, dtype=torch.bool)
    reader = replace(
        Reader.of(settings),
        negatives=partial(_later_columns, trainer) if negatives else None,
        # The label of a pair says nothing of either text alone.
        labels=False if len(columns) > 1 and settings.labels is None else settings.labels,
        scores=partial(_scores, matches) if callable(matches) else None,
    )
    make = partial(make, reader=reader, origins=[places[index] for index in order])
    return _batched(trainer, [rows[index] for index in order], collator, make)


def _later_columns(trainer: Any, batch: Any) -> list[Any]:
    columns = trainer.collect_features(batch)[0] if trains_sentences(trainer) else batch["views"]
    return list(columns[2:])


def _scores(matches: Callable[[Tensor], Tensor], batch: Any) -> Tensor:
    return matches(batch["label"].flatten())


def _training_row(trainer: Any) -> Row:
    """Return a sample of the training set, whose column names decide the prompts."""
    data = trainer.train_dataset
    data = next(iter(data.values())) if isinstance(data, Mapping) else data
    known = trains_sentences(trainer) and data is not None
    return (first_item(data) or {}) if known else {}


def _renamed(row: Row, like: Row) -> Row:
    """Give the row training's column names by position, since prompts and routes use names."""
    own, theirs = input_columns(row), input_columns(like)
    names = {} if set(own) & set(theirs) else dict(zip(own, theirs, strict=False))
    return {names.get(name, name): value for name, value in row.items()}


def _mapped_columns(collator: Any) -> set[str]:
    """Return the column names that the user has given a prompt or a route."""
    maps = [getattr(collator, name, None) for name in ("prompts", "router_mapping")]
    maps += [inner for each in maps if isinstance(each, Mapping) for inner in each.values()]
    return {name for each in maps if isinstance(each, Mapping) for name in each}
