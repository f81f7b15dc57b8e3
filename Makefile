PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint validate bench

# pip would byte-compile on one core, and the libraries' own tests too.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	-$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib
	touch $@

demo: $(READY)
	$(BIN)/jaxsel demo --out results/demo --overwrite

# Compiling is most of these tests' time, and their problems are tiny. `validate` optimizes fully.
QUICK_COMPILE := --xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true \
	--xla_cpu_parallel_codegen_split_count=1

test: $(READY)
	XLA_FLAGS="$(QUICK_COMPILE)" $(BIN)/pytest --numprocesses auto --maxprocesses 8

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

validate: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal -m validation

bench: $(READY)
	$(BIN)/python scripts/bench.py
	$(BIN)/python scripts/bench_functions.py
	$(BIN)/python scripts/bench_lmm_nuts.py
