PYTHON ?= python3
VENV ?= .venv
# `make demo EXTRA=cpu` overrides the choice.
EXTRA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
BIN := $(VENV)/bin
# Idle threads must sleep, since two test processes share the cores.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-slow examples api lint benchmark install

demo: install
	$(BIN)/slidewise demo --out demo

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

examples: install
	$(BIN)/python tests/support/examples.py

api: install
	$(BIN)/python tests/support/api_reference.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: install .venv-lazyslide/bin/lazyslide-installed .venv-slide2vec/bin/slide2vec-installed
	$(BIN)/python -m benchmarks $(OPTIONS)

# Each peer has an environment of its own, with the same torch as ours.
.venv-lazyslide/bin/lazyslide-installed: | install
	$(PYTHON) -m venv .venv-lazyslide
	.venv-lazyslide/bin/pip install 'lazyslide>=0.13' $$($(BIN)/pip freeze | grep -E '^torch(vision)?==')
	touch $@

.venv-slide2vec/bin/slide2vec-installed: | install
	$(PYTHON) -m venv .venv-slide2vec
	.venv-slide2vec/bin/pip install 'slide2vec>=7.1,<8' $$($(BIN)/pip freeze | grep -E '^torch(vision)?==')
	touch $@

install: $(VENV)/installed-$(EXTRA)

$(VENV)/installed-$(EXTRA): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[$(EXTRA),czi,zarr,s3,gs,https,viewer,dev]'
	touch $@
