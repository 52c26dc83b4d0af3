# Each target first sets up .venv through uv, with the Python version of .python-version.
VENV ?= .venv
OUT ?= demo

PEER := .venv-peer
BIN := $(VENV)/bin
TOOL := $(BIN)/spatialdeconv
CONFIG := configs/demo.yaml
INPUTS := $(CONFIG) $(wildcard sample_data/*.h5ad sample_data/*.tsv)

.PHONY: demo test test-slow lint release-check bench clean
.DELETE_ON_ERROR:

demo: $(OUT)/report.html
	@echo "Open $<"

$(OUT)/graph.parquet: $(INPUTS) $(VENV)/.installed
	$(TOOL) build-graph -c $(CONFIG) -o $@

$(OUT)/fit/run.json: $(INPUTS) $(VENV)/.installed
	$(TOOL) fit -c $(CONFIG) -o $(@D)

$(OUT)/smooth/run.json: $(OUT)/fit/run.json $(OUT)/graph.parquet
	$(TOOL) smooth $(OUT)/fit -g $(OUT)/graph.parquet -c $(CONFIG) -o $(@D)

$(OUT)/residuals/run.json: $(OUT)/smooth/run.json
	$(TOOL) residuals $(OUT)/smooth -g $(OUT)/graph.parquet -c $(CONFIG) -o $(@D)

$(OUT)/sweep/run.json: $(INPUTS) $(VENV)/.installed
	$(TOOL) sweep -c $(CONFIG) -o $(@D)

$(OUT)/report.html: $(OUT)/residuals/run.json $(OUT)/sweep/run.json
	$(TOOL) report $(OUT)

test: $(VENV)/.dev-installed
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 -m "not slow and not slurm"

# The system tests, which start processes, Dask clusters and Make.
test-slow: $(VENV)/.dev-installed
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 -m "slow and not slurm"

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Takes about 20 minutes, 12 GB of memory and 6 GB of disk. BENCH="visium 100k" selects cases.
bench: $(VENV)/.installed $(PEER)/.installed
	$(BIN)/python benchmarks/against_peer.py --peer $(PEER)/bin/python $(BENCH)

$(PEER)/.installed:
	scripts/create_venv.sh $(PEER) flashdeconv==0.2.0 anndata pyarrow
	@touch $@

# Slow, and needs root for Slurm, so it is not part of .ci/run.
release-check:
	uv=$$(scripts/find_uv.sh) && UV=$$uv .ci/release-check

$(VENV)/.installed: pyproject.toml .python-version
	scripts/create_venv.sh $(VENV) --editable .
	@touch $@

$(VENV)/.dev-installed: $(VENV)/.installed
	scripts/create_venv.sh $(VENV) --editable ".[dev]"
	@touch $@

clean:
	rm -rf demo benchmarks/work
