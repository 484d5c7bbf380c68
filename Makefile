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

# Run nothing beside these. REUSE=1 keeps the libraries, and ANTs' times, of the last run.
bench: $(READY) peers
	$(BIN)/pip install --quiet --editable ".[train]" rt-utils dcm2niix dcmqi
	$(BIN)/python -m compileall -q atlasfuse
	set -e; for name in whole_job speed kernel growth units dicom refinement registration cohort; do \
	  $(BIN)/python benchmarks/$$name.py; done

bench-papers: $(READY)
	$(BIN)/python benchmarks/papers.py

bench-accuracy: $(READY)
	$(BIN)/pip install --quiet --editable ".[train]"
	$(BIN)/python benchmarks/library.py
	$(BIN)/python benchmarks/accuracy.py
	$(BIN)/python benchmarks/trust.py --method jlf --cases 4
	$(BIN)/python benchmarks/rescans.py

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
