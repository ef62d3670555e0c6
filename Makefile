PYTHON ?= python3
DATA ?= data
BIN := .venv/bin
UV := .uv/bin/uv
export PATH := $(PATH):$(CURDIR)/$(dir $(UV)):$(CURDIR)/$(BIN)

.PHONY: demo test test-compose lint soak bench install redis peers pins
.DEFAULT_GOAL := install

demo: install
	$(BIN)/nextitem demo $(ARGS)

# Three workers keep two cores busy, since many tests wait for a server.
test: install
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

# Builds the images, and runs the compose stack on whichever engine `docker` reaches.
test-compose: .venv/installed
	$(BIN)/pytest tests/compose/check_stack.py $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/hadolint docker/Dockerfile

# Ten minutes of faults under load. For a shorter run: make soak ARGS="--seconds 120 --seed 2"
soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

# DATA holds ml-1m/ml-1m.txt. For some lines only: make bench ARGS="recommend latency"
bench: install peers
	scripts/install-program wrk
	$(BIN)/python -m benchmarks.speed $(DATA) $(ARGS)

install: .venv/compiled redis

redis: .venv/pyvenv.cfg
	@scripts/install-redis $(BIN)

# Any Python can install uv. It then finds, or fetches, the one that .python-version names.
$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/pip install -q 'uv>=0.14'

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv -q --clear --seed .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt | $(UV)
	scripts/install-cpu-torch $(BIN)/python || echo "Taking PyTorch's default build instead."
	$(UV) pip install -q --python $(BIN)/python -c constraints.txt -e '.[train,dev]'
	touch $@

.venv/compiled: .venv/installed
	$(BIN)/python scripts/compile-kernels.py
	touch $@

# Each peer has an environment of its own, because their requirements conflict with ours.
peers: .peers/rectools/installed .peers/replay/installed

# RecTools 0.19 supports no Python after 3.13.
.peers/rectools/installed: PEER_PYTHON := --python 3.13

.peers/%/installed: benchmarks/peers/%.txt | $(UV)
	$(UV) venv -q --clear --seed $(PEER_PYTHON) $(@D)
	scripts/install-cpu-torch $(@D)/bin/python || echo "Taking PyTorch's default build instead."
	$(UV) pip install -q --python $(@D)/bin/python -r $<
	if [ -x $(@D)/bin/opt_in_out ]; then $(@D)/bin/opt_in_out --opt_out; fi # OpenVINO's telemetry
	touch $@

# Records the versions in .venv, but for CUDA's, which PyTorch pins.
# Upgrade there first, and run the tests.
pins:
	{ echo '# The tested versions. Written by `make pins`.'; \
	  $(BIN)/pip freeze --exclude-editable | sed -E 's/\+cpu$$//; /^(cuda-|nvidia-|triton=)/d'; } > constraints.txt
