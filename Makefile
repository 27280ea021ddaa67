PYTHON ?= python3

# torchvision cannot sit beside the pinned torch, so what needs it has its own environment.
BIN := .venv/bin
VISION := .venv-integration/bin
# stable-pretraining adds its callbacks to every Trainer, so it is moved where only its tests see it.
APART := .venv-integration/apart

export MLFLOW_DISABLE_TELEMETRY := true
export HF_HUB_DISABLE_TELEMETRY := 1
export LIGHTLY_DID_VERSION_CHECK := True

.PHONY: demo-finetune demo test test-slow test-floors lint test-integration bench detection causes bugs recovery pictures gpu-check

demo: .venv/demo-installed
	$(BIN)/python examples/demo.py

demo-finetune: .venv/finetune-installed
	$(BIN)/python examples/finetune.py

test: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -m slow

# The oldest releases that pyproject.toml allows. Some have no build for a later Python than 3.10.
test-floors: .venv-floors/installed
	OMP_NUM_THREADS=1 .venv-floors/bin/pytest -n 2 --dist loadfile -m "not slow"

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-integration: .venv-integration/installed
	OMP_NUM_THREADS=1 $(VISION)/pytest -n 2 --dist loadfile tests/integration --ignore tests/integration/apart
	PYTHONPATH=$(CURDIR)/$(APART) $(VISION)/pytest tests/integration/apart

bench: .venv-integration/installed
	$(VISION)/python -m benchmarks.speed --device $(or $(DEVICE),cpu)

# On the machine's own torch, with nothing installed or downloaded.
gpu-check:
	$(PYTHON) -m benchmarks.gpu --device $(or $(DEVICE),cuda)

detection: .venv/dev-installed
	$(BIN)/python -m benchmarks.detection score

causes: .venv-integration/installed
	$(VISION)/python -m benchmarks.causes test

bugs: .venv-integration/installed
	OMP_NUM_THREADS=1 $(VISION)/python -m benchmarks.bugs

recovery: .venv-integration/installed
	$(VISION)/python -m benchmarks.recovery faults test
	$(VISION)/python -m benchmarks.recovery good

pictures: .venv/dev-installed
	$(BIN)/python -m benchmarks.pictures

.venv/%-installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@

.venv-floors/installed: pyproject.toml
	test -x .venv-floors/bin/pip || $(PYTHON) -m venv .venv-floors
	$(PYTHON) tests/floors.py > .venv-floors/floors.txt
	.venv-floors/bin/pip install --quiet -c .venv-floors/floors.txt -e ".[dev,wandb]"
	touch $@

# The package goes in last, so that two environments made side by side do not build it at once.
.venv-integration/installed: pyproject.toml requirements-integration.txt
	test -x $(VISION)/pip || $(PYTHON) -m venv .venv-integration
	$(VISION)/pip install --quiet -r requirements-integration.txt
	$(VISION)/pip install --quiet -c requirements-integration.txt -e ".[demo]"
	$(VISION)/pip uninstall --quiet --yes stable-pretraining
	$(VISION)/pip install --quiet --upgrade --no-deps --target $(APART) -c requirements-integration.txt stable-pretraining
	touch $@
