# Each target builds the virtual environment that it needs. See docs/contributing.md.

PYTHON ?= python3
ARGS ?=

BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile
PINS := requirements/constraints.txt
FRESH_STUBS := build/stubs

# .ci/run installs buf and grpcurl here.
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: help demo test lint format protos check-protos bench scaling chaos soak clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-14s%s\n", $$1, $$2 }' Makefile

demo: .venv/ready ## Train a small transformer with DDP (takes ARGS)
	$(BIN)/python examples/train_ddp.py $(ARGS)

test: .venv/ready ## Run the tests, then those that use links again over gRPC alone
	$(BIN)/python -m compileall -q mesh_client mesh_server debugger protos
	env -u MESH_TRANSPORT $(PYTEST)
	MESH_TRANSPORT=grpc $(PYTEST) -m procs

lint: .venv/ready ## Check style, formatting, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/ready ## Sort imports and format the code
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

protos: .venv-protos/ready ## Generate the stubs from the .proto files
	$(generate-stubs)
	rm -f protos/mesh_api/v1/*_pb2*
	cp $(FRESH_STUBS)/mesh_api/v1/* protos/mesh_api/v1/

check-protos: .venv-protos/ready ## Fail if the stubs do not match the .proto files
	$(generate-stubs)
	@diff -ru -x '*.proto' -x __init__.py -x __pycache__ \
		protos/mesh_api/v1 $(FRESH_STUBS)/mesh_api/v1 \
		|| { echo "The stubs are stale: run 'make protos' and commit the result." >&2; exit 1; }

bench: .venv/ready .venv-peers/ready ## Compare speed with Monarch and Ray (takes ARGS)
	$(BIN)/python -m benchmarks --peers-python "$(CURDIR)/.venv-peers/bin/python" $(ARGS)

scaling: .venv/ready ## Measure how time and memory grow with procs and bytes (takes ARGS)
	$(BIN)/python -m benchmarks.scaling $(ARGS)

chaos: .venv/ready ## Inject seeded faults under traffic, and check the promises (takes ARGS)
	PYTHONPATH=tests $(BIN)/python -m chaos $(ARGS)

soak: .venv/ready ## Check that memory, threads and descriptors stay flat (takes ARGS)
	PYTHONPATH=tests $(BIN)/python -m chaos.soak $(ARGS)

clean: ## Remove the environments, tools and caches
	rm -rf .venv .venv-protos .venv-peers .tools build dist
	rm -rf .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

define generate-stubs
rm -rf $(FRESH_STUBS) && mkdir -p $(FRESH_STUBS)
PATH=".venv-protos/bin:$$PATH" python -m grpc_tools.protoc --proto_path=protos \
	--python_out=$(FRESH_STUBS) --grpc_python_out=$(FRESH_STUBS) \
	--mypy_out=quiet:$(FRESH_STUBS) --mypy_grpc_out=quiet:$(FRESH_STUBS) \
	protos/mesh_api/v1/*.proto
endef

# `ready` is written last, so an install that was interrupted runs again.
define create-venv
@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
	|| { echo "Python 3.11 or newer is needed: pass one, as in PYTHON=python3.12." >&2; exit 1; }
test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
endef

# The build backend is installed here, since constraints do not reach an isolated build.
.venv/ready: pyproject.toml $(PINS)
	$(create-venv)
	$(@D)/bin/python -m pip install --quiet -c $(PINS) hatchling editables
	$(@D)/bin/python -m pip install -c $(PINS) --no-build-isolation -e '.[dev]'
	touch $@

.venv-protos/ready: requirements/protos.txt
	$(create-venv)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

.venv-peers/ready: benchmarks/requirements.txt
	$(create-venv)
	$(@D)/bin/python -m pip install -r $<
	touch $@
