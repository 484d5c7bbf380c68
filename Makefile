# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint docs sample peers bench bench-papers bench-accuracy

demo: $(READY)
	$(BIN)/atlasfuse demo demo

test: $(READY)
	$(BIN)/pytest -n auto --dist loadgroup

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/python docs/commands.py > docs/commands.md

sample: $(READY)
	$(BIN)/python -c "from atlasfuse.jobs.demo import write_sample; write_sample()"

# ANTs, for the benchmarks.
peers: .peers/bin/antsJointFusion

.peers/bin/antsJointFusion:
	micromamba create --yes --quiet --prefix $(CURDIR)/.peers --channel conda-forge ants

# Run nothing beside these. PARTS chooses among the parts of benchmarks/speed.py.
bench: $(READY) peers
	$(BIN)/python benchmarks/speed.py $(PARTS)
ifndef PARTS
	$(BIN)/python benchmarks/refinement.py
	$(BIN)/python benchmarks/registration.py
endif

bench-papers: $(READY)
	$(BIN)/python benchmarks/papers.py

bench-accuracy: $(READY)
	$(BIN)/python benchmarks/accuracy.py
	$(BIN)/python benchmarks/trust.py --method jlf --cases 4

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
