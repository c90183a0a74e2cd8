# A thin layer over cargo and pytest. `make help` lists the verbs.

PREFIX  ?= /usr/local
PROFILE ?= release
PARTS   ?= fabric plugin ucp tool
CACHE   ?= $(HOME)/.cache/selvedge

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
BUILT  := $(TARGET)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
STAGE  := $(CURDIR)/target/stage
ROOT    = $(DESTDIR)$(PREFIX)
PYTHON := $(CACHE)/python/bin/python
PYTEST := $(PYTHON) -m pytest
TOOLS  := $(CACHE)/python/.ready
WHEELS := $(CACHE)/wheels/.ready
PEERS  := $(CACHE)/openmpi/.ready $(CACHE)/mpich/.ready $(CACHE)/headers/.ready

export SELVEDGE_TEST_CACHE   := $(CACHE)
export SELVEDGE_TEST_INCLUDE ?= $(CACHE)/headers/include:$(CACHE)/openmpi/include

package.fabric := selvedge-fabric
package.plugin := selvedge-fabric-plugin
package.ucp    := selvedge-ucp
package.tool   := selvedge
conda.openmpi  := openmpi=5.0.11 ucx=1.22.0 libfabric=2.6.0
conda.mpich    := mpich=5.0.2 libfabric=2.6.0
# The newest libfabric that conda-forge ships with headers.
conda.headers  := --no-deps libfabric=1.22.0

.NOTPARALLEL:
.PHONY: build help install stage test test-rust test-loom test-programs lint soak-sim mutants soak gauge bench

build: ## Build the libraries and the tool (PROFILE=release|dev, PARTS="fabric plugin ucp tool")
	cargo build --profile $(PROFILE) $(foreach part,$(PARTS),-p $(or $(package.$(part)),$(error no part named $(part))))

help: ## List these verbs
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 16

install: build $(addprefix install-,$(PARTS)) ## Install under PREFIX

VERSION   := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
pkg-config = mkdir -p $(ROOT)/lib/pkgconfig && sed 's/@FACE@/$1/g; s/@VERSION@/$(VERSION)/' packaging/selvedge.pc.in \
               >$(ROOT)/lib/pkgconfig/selvedge-$1.pc

install-fabric:
	$(call pkg-config,fabric)
	install -D $(BUILT)/libfabric.so $(ROOT)/lib/libfabric.so.1
	ln -sf libfabric.so.1 $(ROOT)/lib/libfabric.so
install-plugin:
	install -D $(BUILT)/libselvedge_fi.so $(ROOT)/lib/libfabric/libselvedge-fi.so
install-ucp:
	$(call pkg-config,ucp)
	install -D $(BUILT)/libucp.so $(ROOT)/lib/libucp.so.0
	ln -sf libucp.so.0 $(ROOT)/lib/libucp.so
install-tool:
	install -D $(BUILT)/selvedge $(ROOT)/bin/selvedge

stage: ## Install under target/stage, where the tests and benchmarks look
	@$(MAKE) --no-print-directory install PREFIX=$(STAGE) DESTDIR=

test: test-rust test-loom test-programs gauge ## Run every test that needs no special hardware

test-rust: $(PEERS) ## Unit, property, conformance and simulator tests
	cargo test --workspace

test-loom: ## Model-check the code that threads and processes share
	RUSTFLAGS="--cfg loom" cargo test --target-dir $(TARGET)/loom -p selvedge-transport -p selvedge-worker --lib loom

test-programs: stage $(TOOLS) $(PEERS) $(WHEELS) ## C, MPI and Python programs against the staged libraries (ARGS go to pytest)
	$(PYTEST) -n 2 $(ARGS)

lint: $(TOOLS) ## Formatting, clippy, ruff and mypy
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy

soak-sim: ## Simulate 100,000 seeds, and 10,000 endpoints
	cargo run --release -p selvedge-sim -- 100000
	cargo test --release -p selvedge-sim --test scale -- --ignored --nocapture

mutants: ## Put known bugs into a copy of the tree, and see that a test catches each
	python3 tests/mutants.py

soak: soak-sim stage $(TOOLS) $(PEERS) ## The simulator and the fault tests at their full counts
	cargo test --release -p selvedge-worker --test crowd -- --ignored
	$(PYTEST) --soak tests/faults tests/gpu tests/mpi $(ARGS)

gauge: stage $(TOOLS) $(PEERS) ## Count the fast path's instructions (ARGS=--update stores a new baseline)
	PYTHONPATH=tests $(PYTHON) -m bench.gauge $(ARGS)

bench: stage $(TOOLS) $(PEERS) $(WHEELS) ## Race UCX, libfabric and Open MPI's own transports (ARGS=--help)
	PYTHONPATH=tests $(PYTHON) -m bench $(ARGS)

include fuzz/fuzz.mk
include packaging/package.mk
include tests/arm/arm.mk
include tests/gpu/gpu.mk
include tests/rdma/rdma.mk
include tests/sanitize/sanitize.mk

$(TOOLS): tests/requirements.txt
	python3 -m venv $(@D)
	$(PYTHON) -m pip install --quiet --requirement $<
	@touch $@

$(WHEELS): tests/ai/wheels.txt
	python3 -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-deps --requirement $<
	@touch $@

$(CACHE)/%/.ready:
	@command -v micromamba >/dev/null || { \
	  echo "The tests get $(conda.$*) from conda-forge with micromamba, which is not on PATH." >&2; \
	  echo "Install micromamba and run this again. Building and installing Selvedge do not need it." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(@D) --channel conda-forge $(conda.$*)
	@touch $@
