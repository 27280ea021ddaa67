"""The package's imports go one way, and name only what it declares."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions, requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PACKAGE = "uniformity_monitor"
TOP_TO_BOTTOM = [
    {"__main__"},
    {"cli", "callback", "monitor", "metric", "losses"},
    {"_adapters"},
    {"_session"},
    {"_diagnose"},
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
