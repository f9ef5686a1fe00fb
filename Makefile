PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST_PYTHON ?= .programs/3.14/bin/python
PROTOS := $(wildcard protos/app_protos/*.proto)
SERVICES := $(wildcard examples/*/*.proto tests/apps/*.proto)
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -Iprotos
WITH_PROGRAMS := PATH="$(CURDIR)/.programs/servers/bin:$(CURDIR)/.programs/clients/bin:$$PATH:$(CURDIR)/.programs/proxies/bin"
TESTS_OF_EXTRAS := $(addprefix tests/integration/,doors/test_activities.py doors/test_temporal.py::test_payloads_and_errors reporting/test_watching.py)
# More than two cores can run at once, since most tests spend half of their time waiting.
IN_PARALLEL := -n 3
# The corpus plays its cases side by side, and needs the machine to itself.
CORPUS := tests/integration/detection/test_corpus.py

.PHONY: run test test-newest test-lowest test-integration lint protos check-protos bench

run: $(VENV)/installed
	$(BIN)/supervisor serve --apps examples/apps.toml

test: $(VENV)/installed-dev
	$(BIN)/pytest $(IN_PARALLEL) -m 'not long'

# These three need the programs that .ci/install-programs installs.
test-newest:
	$(MAKE) test VENV=.venv-newest PYTHON=$(NEWEST_PYTHON)

# The shipped schema is as the newest pydantic writes it, so its test is left out.
test-lowest: .venv-lowest/installed
	$(WITH_PROGRAMS) .venv-lowest/bin/pytest $(IN_PARALLEL) --timeout 900 -m 'not long' -k 'not shipped_schema' $(filter-out tests/integration/%,$(wildcard tests/*/test_*.py)) $(TESTS_OF_EXTRAS)

test-integration: $(VENV)/installed-dev
	$(BIN)/pytest $(IN_PARALLEL) -m long
	$(WITH_PROGRAMS) $(BIN)/pytest $(IN_PARALLEL) --timeout 900 tests/integration --ignore $(CORPUS)
	$(WITH_PROGRAMS) $(BIN)/pytest --timeout 900 $(CORPUS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: .venv-protoc/installed
	$(PROTOC) --python_out=protos --pyi_out=protos $(PROTOS)
	for file in $(SERVICES); do at=$$(dirname $$file); $(PROTOC) -I$$at --python_out=$$at --grpc_python_out=$$at $$file; done

check-protos: .venv-protoc/installed
	out=$$(mktemp -d) && trap 'rm -rf $$out' EXIT && \
	$(PROTOC) --python_out=$$out --pyi_out=$$out $(PROTOS) && \
	for file in $$out/app_protos/*; do diff -u protos/app_protos/$${file##*/} $$file || exit 1; done

bench: $(VENV)/installed-dev
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(WITH_PROGRAMS) $(BIN)/python -m benchmarks $(ONLY)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@ $(VENV)/installed

# mcp, which only the corpus uses, needs newer releases than these.
.venv-lowest/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) .ci/lowest-releases > .venv-lowest/constraints.txt
	grep -v '^mcp' requirements-dev.txt | .venv-lowest/bin/pip install -q -c .venv-lowest/constraints.txt -r /dev/stdin
	touch $@

# Generated code refuses a protobuf older than its generator.
.venv-protoc/installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -q grpcio-tools==1.62.3 'setuptools<80'
	touch $@
