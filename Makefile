PYTHON ?= python3
BIN := .venv/bin
UV := .venvs/uv/bin/uv
TESTS ?= tests
INSTALL ?= $(BIN)/pip install
# One thread a worker: two workers that each take every core slow one another down.
run_pytest = OMP_NUM_THREADS=1 $(1)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile
PYTEST := $(call run_pytest,$(BIN))

.PHONY: demo test test-slow test-real test-oldest test-newest test-gpu lint bench bench-gpu

demo: .venv/.installed
	$(BIN)/cutaway heads google-bert/bert-base-uncased --out runs/demo/heads
	$(BIN)/cutaway transplant google-bert/bert-base-uncased --out runs/demo/transplant
	$(BIN)/cutaway registers facebook/dinov2-base --out runs/demo/registers
	$(BIN)/cutaway lesion timm/resnet50.a1_in1k --out runs/demo/lesion
	$(BIN)/cutaway show $(addprefix runs/demo/,heads transplant registers lesion) --brief --out runs/demo/index.html

test: .venv/.installed
	$(PYTEST) -m "not slow"

test-slow: .venv/.installed
	$(PYTEST) -m slow

test-real: .venv/.installed
	$(PYTEST) --real --dist worksteal # the examples are most of the time, and are in one file

# Pins every lower bound. `--resolution lowest-direct` would raise one to suit an indirect dependency, without saying so.
test-oldest: $(UV) .venvs/oldest/pyvenv.cfg
	grep -oE '"[a-z0-9-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' > .venvs/oldest/constraints.txt
	$(UV) pip install --quiet --python .venvs/oldest --constraints .venvs/oldest/constraints.txt \
		--editable ".[test,transformer-lens]"
	$(call run_pytest,.venvs/oldest/bin) -k "not slow or users_text_stays_text and heads"

# The second install gets the newest transformers even if another package caps it; `pip check` then reports the cap.
test-newest: $(UV) .venvs/newest/pyvenv.cfg
	$(UV) pip install --quiet --python .venvs/newest --upgrade --editable ".[test]"
	$(UV) pip install --quiet --python .venvs/newest --upgrade-package transformers transformers
	$(UV) pip check --python .venvs/newest
	$(call run_pytest,.venvs/newest/bin) --no-extras --dist worksteal -k "not slow or test_families" $(TESTS)

# The CPU computes each expected table at full model size, so each worker gets several threads.
test-gpu: .venv/.installed
	OMP_NUM_THREADS=4 $(BIN)/pytest -q --numprocesses 4 --gpu cuda

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/table.py
	$(BIN)/python benchmarks/reading.py

bench-gpu: .venv/.installed
	$(BIN)/python benchmarks/gpu.py

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --quiet --editable ".[dev]"
	touch $@

.venvs/%/pyvenv.cfg:
	$(PYTHON) -m venv --without-pip $(@D)

$(UV):
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv
