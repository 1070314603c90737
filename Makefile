PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
BUILDER ?= docker
TAG ?= $(shell sed -n 's/^appVersion: //p' charts/kvpush/Chart.yaml)
VLLM_VERSIONS = $$($(BIN)/python -c 'from kvpush_connector.compatibility import *; print(*QUALIFIED_VERSIONS)')
WITH_FAULTS := $(patsubst %,tests/api_server/test_%.py,operator_faults scaling stays_put)
BESIDE_INSTALL := $(patsubst %,tests/api_server/test_%.py,argocd kstatus lost_nodes problems)

# Many images set this. The tests start hundreds of processes, and bytecode halves each one's start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-packaging test-simulations test-api-server test-operator-faults test-install qualify test-compat check bench image setup generate lock clean

demo: $(READY)  ## KEEP=1 leaves the cluster up
	@$(BIN)/kvpush-lab demo $(if $(KEEP),--keep)

# The downloads run beside `check`. The API server's tests mostly wait, so they run as three parts of about equal
# length. Engines need every core, so they run last and alone.
test: $(READY)
	$(MAKE) --jobs=2 --output-sync check test-packaging test-simulations
	$(MAKE) --jobs=3 --output-sync test-api-server test-operator-faults test-install
	$(BIN)/pytest tests $(addprefix --ignore=tests/,unit api_server install packaging) --ignore=tests/release/test_upgrade.py

test-packaging: $(READY)  # if the fetch fails, the tests that need it try again, and say why
	-$(BIN)/kvpush-lab fetch
	$(BIN)/pytest tests/packaging

test-simulations: $(READY)
	$(BIN)/pytest -q --numprocesses=2 -m long_simulation tests/unit

test-api-server: $(READY)
	$(BIN)/pytest tests/api_server $(addprefix --ignore=,$(WITH_FAULTS) $(BESIDE_INSTALL))

test-operator-faults: $(READY)
	$(BIN)/pytest $(WITH_FAULTS)

test-install: $(READY)
	$(BIN)/pytest $(BESIDE_INSTALL) tests/install tests/release/test_upgrade.py

test-gpu:  ## split against unsplit answers on this machine's NVIDIA GPU, with a report to send us
	$(if $(shell command -v nvidia-smi),,$(error These tests need an NVIDIA GPU, and this machine has no nvidia-smi))
	@$(MAKE) --silent setup
	@$(BIN)/kvpush-lab test-gpu

test-compat: $(READY)  ## the connector's tests, on each vLLM that it is qualified for
	for version in $(VLLM_VERSIONS); do \
		echo "vLLM $$version"; KVPUSH_LAB_VLLM=$$version $(BIN)/pytest tests/engines/test_handoff.py || exit; \
	done

qualify: $(READY)  ## every long test and scenario. It takes hours, and goes on where it was stopped. ONLY=regex, DATA=folder
	$(BIN)/kvpush-lab qualify --only='$(value ONLY)' $(if $(DATA),--data='$(DATA)')

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q --numprocesses=2 -m 'not long_simulation' tests/unit

bench: $(READY)
	$(BIN)/kvpush-lab bench

image:  ## REGISTRY=123456789012.dkr.ecr.us-west-2.amazonaws.com; also TAG, BASE, and BUILDER=buildah or podman
	$(if $(REGISTRY),,$(error Name a registry of your own: make image REGISTRY=...))
	$(BUILDER) build --platform linux/amd64 $(if $(BASE),--build-arg BASE=$(BASE)) $(BUILD_FLAGS) -t $(REGISTRY)/kvpush:$(TAG) .
	$(BUILDER) push $(REGISTRY)/kvpush:$(TAG)

setup: $(READY)

$(READY): pyproject.toml requirements/dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvpush needs Python 3.11 or newer: make PYTHON=...")'
	@echo "Building .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install -q $$(grep '^uv==' requirements/dev.txt)
	@$(BIN)/uv pip install -q -p .venv -r requirements/dev.txt -e .
	@touch $@

generate: $(READY)  ## the CRD, the API reference, the page of results and deploy/operator.yaml
	$(BIN)/python -m kvpush_lab.generate

LOCK := $(BIN)/uv pip compile -q --python-version 3.11 --no-header --no-annotate
lock: $(READY)
	$(LOCK) --universal pyproject.toml requirements/dev.in --extra lab -o requirements/dev.txt
	$(LOCK) --python-platform x86_64-manylinux_2_35 requirements/engine.in --excludes requirements/engine-excludes.txt -o requirements/engine.txt

clean:
	-test ! -x $(BIN)/kvpush-lab || $(BIN)/kvpush-lab down
	rm -rf .venv .lab dist
