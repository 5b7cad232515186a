# Each target builds the virtual environment that it needs. See docs/contributing.md.

PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= $(firstword $(wildcard .tools/python/bin/python3.13) python3.13)
WORKERS ?= 3
ARGS ?=

BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder
PINS := requirements/constraints.txt
FRESH_STUBS := build/stubs

# It runs alone: hundreds of busy procs could keep another test's host agent past its short lease.
CROWDING_TESTS := tests/cluster/test_scale.py

# These need no torch, and between them use every dependency. The first group runs on both transports.
LINK_TESTS := $(patsubst %,tests/integration/test_%.py,endpoints errors futures deadlines recovery)
CORE_TESTS := $(LINK_TESTS) \
	$(patsubst %,tests/integration/test_%.py,async_actors grpc_clients debugger command) \
	tests/cluster/test_hosts.py tests/unit/test_debugger_grammar.py \
	tests/cluster/test_security.py::test_a_controller_is_told_why_it_was_refused \
	tests/integration/test_telemetry.py::test_a_collector_gets_one_trace_with_its_logs_and_metrics \
	tests/cluster/test_workspace.py::test_gitignore_applies_as_in_git

# .ci/run installs buf and grpcurl here.
export PATH := $(CURDIR)/.tools/bin:$(PATH)

# The tests start thousands of processes, each of which would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-all test-oldest test-newest lint format dist protos check-protos check-api
.PHONY: bench scaling chaos soak clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-14s%s\n", $$1, $$2 }' Makefile

demo: .venv/ready ## Train a small transformer with DDP (takes ARGS)
	$(BIN)/python examples/train_ddp.py $(ARGS)

test: .venv/ready ## Run the quick tests, as before each commit
	env -u MESH_TRANSPORT $(PYTEST) -m "not slow" tests/unit tests/integration

test-all: .venv/ready ## Run the rest: the slow tests, then those that use links over gRPC alone
	env -u MESH_TRANSPORT $(PYTEST) -m slow --ignore=$(CROWDING_TESTS)
	env -u MESH_TRANSPORT $(BIN)/python -m pytest $(CROWDING_TESTS)
	MESH_TRANSPORT=grpc $(PYTEST) -m procs

test-oldest: .venv-oldest/ready ## Test the core without torch, on Python 3.11 and the oldest dependencies
	$(test-core)

test-newest: .venv-newest/ready ## Test the core without torch, on Python 3.13 and the newest dependencies
	$(test-core)

lint: .venv/ready ## Check style, formatting, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/ready ## Sort imports and format the code
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

dist: .venv/ready ## Build a wheel and an sdist into dist/
	$(BIN)/python -m hatchling build

protos: .venv-protos/ready ## Generate the stubs from the .proto files
	$(generate-stubs)
	rm -f protos/mesh_api/v1/*_pb2*
	cp $(FRESH_STUBS)/mesh_api/v1/* protos/mesh_api/v1/

check-protos: .venv-protos/ready ## Fail if the stubs do not match the .proto files
	$(generate-stubs)
	@diff -ru -x '*.proto' -x __init__.py -x __pycache__ \
		protos/mesh_api/v1 $(FRESH_STUBS)/mesh_api/v1 \
		|| { echo "The stubs are stale: run 'make protos' and commit the result." >&2; exit 1; }

check-api: ## Lint the .proto files, and fail if they break a client of an earlier commit
	buf lint protos
	.ci/check-breaking

# Their jobs record histories as any does, but not in your home.
scaling chaos soak: export XDG_STATE_HOME = $(CURDIR)/build/state

bench: .venv/ready .venv-peers/ready ## Compare speed with Monarch and Ray (takes ARGS)
	$(BIN)/python -m benchmarks --peers-python "$(CURDIR)/.venv-peers/bin/python" $(ARGS)

scaling: .venv/ready ## Measure how time and memory grow with procs and bytes (takes ARGS)
	$(BIN)/python -m benchmarks.scaling $(ARGS)

chaos: .venv/ready ## Inject seeded faults under traffic, and check the promises (takes ARGS)
	PYTHONPATH=tests $(BIN)/python -m chaos $(ARGS)

soak: .venv/ready ## Check that memory, threads and descriptors stay flat (takes ARGS)
	PYTHONPATH=tests $(BIN)/python -m chaos.soak $(ARGS)

clean: ## Remove the environments, tools and caches
	rm -rf .venv .venv-* .tools build dist
	rm -rf .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

define generate-stubs
rm -rf $(FRESH_STUBS) && mkdir -p $(FRESH_STUBS)
PATH=".venv-protos/bin:$$PATH" python -m grpc_tools.protoc --proto_path=protos \
	--python_out=$(FRESH_STUBS) --grpc_python_out=$(FRESH_STUBS) \
	--mypy_out=quiet:$(FRESH_STUBS) --mypy_grpc_out=quiet:$(FRESH_STUBS) \
	protos/mesh_api/v1/*.proto
endef

define test-core
$(<D)/bin/python -c 'from importlib.util import find_spec as has; assert not (has("torch") or has("numpy"))'
env -u MESH_TRANSPORT $(<D)/bin/python -m pytest $(CORE_TESTS)
MESH_TRANSPORT=grpc $(<D)/bin/python -m pytest -m procs $(LINK_TESTS)
endef

# `ready` is written last, so an install that was interrupted runs again.
define create-venv
@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
	|| { echo "$(PYTHON) is not Python 3.11 or newer: docs/contributing.md says how to pass one." >&2; exit 1; }
test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
endef

# Takes an extra and constraints. The build backend is installed here, since constraints do not
# reach an isolated build.
define install-project
$(@D)/bin/python -m pip install --quiet -c $(2) hatchling editables
$(@D)/bin/python -m pip install -c $(2) --no-build-isolation -e '.[$(1)]'
touch $@
endef

.venv/ready: pyproject.toml $(PINS)
	$(create-venv)
	$(call install-project,dev,$(PINS))

.venv-oldest/ready: override PYTHON = $(OLDEST_PYTHON)
.venv-oldest/ready: pyproject.toml requirements/oldest.txt $(PINS)
	$(create-venv)
	awk -F == '!seen[$$1]++' requirements/oldest.txt $(PINS) >$(@D)/constraints.txt
	$(call install-project,test,$(@D)/constraints.txt)

.venv-newest/ready: override PYTHON = $(NEWEST_PYTHON)
.venv-newest/ready: pyproject.toml $(PINS)
	$(create-venv)
	$(call install-project,test,$(PINS))

.venv-protos/ready: requirements/protos.txt
	$(create-venv)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

.venv-peers/ready: benchmarks/requirements.txt
	$(create-venv)
	$(@D)/bin/python -m pip install -r $<
	touch $@
