"""The package's imports go one way, and name only what it declares. Its state has one owner."""

import ast
import re
import sys
import traceback
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions, requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.models import Model, held_out, train_loader, trainer_with
from uniformity_monitor import UniformityMonitor

ROOT = Path(__file__).parents[1]
PACKAGE = "uniformity_monitor"
TOP_TO_BOTTOM = [
    {"__main__"},
    {"cli", "callback", "monitor", "metric", "losses"},
    {"_adapters"},
    {"_session"},
    {"_diagnose", "_recovery"},
    {"_wiring"},
    {"_locate", "_sinks"},
    {"_sets"},
    {"_embed"},
    {"_data"},
    {"_isolation"},
    {"_torch"},
    {"_plots", "_settings", "_record"},
    {"_checkpoints"},
    {"_measure"},
    {"functional", "report"},
    {"_text"},
    {"rules"},
    {"_core"},
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / PACKAGE).rglob("*.py")
}


def imported(module):
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (part if part in FILES else node.module for part in parts)


# The root imports nothing until a name is asked for.
GRAPH = {m: set(imported(m)) & FILES.keys() - {PACKAGE} for m in FILES if m != PACKAGE}


def test_there_is_no_import_cycle():
    assert set(TopologicalSorter(GRAPH).static_order()) == GRAPH.keys()


def test_no_module_but_the_root_hides_an_import_in_a_string():
    hidden = re.compile(rf"import_module\(f?\"{PACKAGE}")
    assert [m for m in GRAPH if hidden.search(FILES[m].read_text(encoding="utf-8"))] == []


def test_no_part_imports_from_one_above_it_or_beside_it():
    depth = {part: index for index, parts in enumerate(TOP_TO_BOTTOM) for part in parts}
    edges = {(a.split(".")[1], b.split(".")[1]) for a, others in GRAPH.items() for b in others}
    assert [(a, b) for a, b in edges if a != b and depth[a] >= depth[b]] == []


def test_every_imported_package_is_declared():
    needs = [Requirement(text) for text in requires("uniformity-monitor")]
    declared = {canonicalize_name(need.name) for need in needs if "dev" not in str(need.marker)}
    names = {name.partition(".")[0] for module in FILES for name in imported(module)}
    providers = packages_distributions()
    for name in names - sys.stdlib_module_names - {PACKAGE}:
        assert declared & set(map(canonicalize_name, providers.get(name, [name]))), name


def nodes_of(kind):
    for module, path in FILES.items():
        tree = ast.parse(path.read_text(encoding="utf-8"))
        own = module.removeprefix(f"{PACKAGE}.")
        yield from ((own, node) for node in ast.walk(tree) if isinstance(node, kind))


EXCHANGES = {"all_gather", "all_of", "any_of", "run_on_all", "combined", "from_rank_zero"}
EXCHANGE_PLACES = {
    "choosing sets": "_adapters.held_out _adapters.lightning.batches",
    "reading a set": "_sets.loader_set _sets.training_set _sets.validation_set",
    "making a plan": "_locate.planning _locate.trials _session.planner",
    "the first step": "_session.session _session.first_step _session.baseline",
    "revising a plan": "_locate.revision _session.retracer",
    "a pass": "_embed.passes _embed.runner",
    "a check": "_session.checker _session.measuring _session.stopper",
    "a rollback": "_session.recoverer",
    "the evidence": "_session.evidence",
    "the wiring": "_session.wiring",
    "a diagnosis": "_diagnose.diagnoser _diagnose.probe",
    "a checkpoint": "_session.checkpointer _adapters.plain _adapters.lightning.store "
    "_adapters.transformers.store",
    "the exchanges themselves": "_core.peers _core.gather",
}


def test_ranks_exchange_data_only_in_the_named_places():
    found = {module for module, node in nodes_of(ast.Attribute) if node.attr in EXCHANGES}
    assert found - {"metric"} == set(" ".join(EXCHANGE_PLACES.values()).split())


def test_no_attribute_of_the_packages_classes_is_assigned_from_outside():
    def is_own(node):
        return isinstance(node.value, ast.Name) and node.value.id == "self"

    stores = [(m, node) for m, node in nodes_of(ast.Attribute) if isinstance(node.ctx, ast.Store)]
    declared = {node.attr for _, node in stores if is_own(node)}
    declared |= {getattr(node.target, "id", "") for _, node in nodes_of(ast.AnnAssign)}
    assigned = {node.attr for _, node in stores if not is_own(node)}
    # These three are assigned on the user's tensors, modules and random number generators.
    assert assigned & declared == {"data", "training", "state"}


def test_the_model_runs_at_most_twelve_frames_below_the_hook():
    depths = []

    def count(*_):
        frames = traceback.extract_stack()
        depths.append(sum(str(ROOT / PACKAGE) in frame.filename for frame in frames))

    model = Model()
    model.backbone.register_forward_pre_hook(count)
    trainer_with(UniformityMonitor(held_out=held_out(), strict=True)).fit(model, train_loader())
    # The last call is a check's, and its first frame is the hook itself.
    assert 0 < depths[-1] <= 12
