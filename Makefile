PYTHON ?= python3
VENV ?= .venv
OLDER_PYTHON ?= python3.14
PEERS ?= $(VENV)-peers
BIN := $(VENV)/bin

.PHONY: demo test lint docs vignettes bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each set of extras; "base" is the package alone.
.PRECIOUS: $(VENV)/.installed-%
$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	touch $@

demo: $(VENV)/.installed-base
	$(BIN)/python -W error examples/demo.py

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/python -c "import semireg; semireg.install_stan()"
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

# Each target keeps its own executed pages, which KEEP=1 reuses.
docs: QUICK := -D quick=1
docs vignettes: $(VENV)/.installed-docs
	$(BIN)/python -c "import semireg; semireg.install_stan()"
	$(if $(KEEP),,rm -rf build/$@)
	$(BIN)/sphinx-build --fail-on-warning --write-all --conf-dir docs \
		--doctree-dir build/$@/pages $(QUICK) . build/$@/html
	rm -rf site
	cp -R build/$@/html site

# Some peers pin older libraries, or have no build for semireg's Python, so they get their own environment.
$(PEERS)/.installed: benchmarks/peer-requirements.txt
	$(OLDER_PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@

bench: $(VENV)/.installed-base $(PEERS)/.installed
	$(BIN)/python -c "import semireg; semireg.install_stan()"
	PEER_PYTHON=$(PEERS)/bin/python $(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/calls.py
	$(BIN)/python benchmarks/wide.py
	for study in glmer bambi corners sampler; do \
		PEER_PYTHON=$(PEERS)/bin/python $(BIN)/python benchmarks/multilevel.py $$study || exit; done
	$(BIN)/python benchmarks/imputation.py speed
	$(BIN)/python benchmarks/medical.py dicom
	$(BIN)/python benchmarks/training.py
