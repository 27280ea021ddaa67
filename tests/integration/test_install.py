"""Installed outside the checkout, the package runs the README's snippet; and the demo works."""

import re
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_docs import ROOT, snippets

CHECK = """
import uniformity_monitor
assert monitor.stop_reason
print(uniformity_monitor.__file__)
"""


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_snippet_runs_from_an_installed_copy(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", str(ROOT), "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")
        (requirement,) = Path("dist").glob("*.whl")
    run(sys.executable, "-m", "venv", "env")
    python = tmp_path / "env" / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", "--no-deps", requirement)
    # A path in a .pth file lends the large dependencies, but not the editable install among them.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])

    program = snippets(ROOT / "README.md")[0] + CHECK
    assert run(python, "-c", program).splitlines()[-1].startswith(str(packages))
    assert (packages / "uniformity_monitor" / "py.typed").exists()
    (log,) = Path("lightning_logs").glob("*/*.jsonl")
    run(python.with_name("uniformity-monitor"), "report", log, "-o", "page.html")
    assert "projector" in Path("page.html").read_text()


def test_the_demo_stops_only_the_run_without_stop_gradient():
    output = run(sys.executable, ROOT / "examples" / "demo.py")
    healthy, broken = output.split("== SimSiam, no-stop-gradient ==")
    assert re.findall(r"^uniformity_monitor: (\w+)", healthy, re.M) == ["Watching", "Verdict"]
    assert re.search(r"WARNING at epoch 0 \(step 1\): miswired.*Is a stop-gradient", broken, re.S)
    assert re.search(r"STOPPED at .*: dimensional collapse in `projector`", broken)
    assert len(broken.partition("Directions in use")[0].split()) < 250
    assert "mlflow ui --backend-store-uri sqlite:///" in broken


def test_the_fine_tune_with_too_high_a_rate_recovers_and_ends_above_its_baseline():
    output = run(sys.executable, ROOT / "examples" / "finetune.py")
    assert "ROLLED BACK" in output
    assert "STOPPED" not in output
    first, *checks, last = map(float, re.search("Retrieval by check: (.*)", output)[1].split())
    assert min(checks) < first / 2 < first < last
