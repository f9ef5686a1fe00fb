PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard protos/app_protos/*.proto)
SERVICES := $(wildcard examples/*/*.proto tests/apps/*.proto)
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -Iprotos
WITH_PROGRAMS := PATH="$(CURDIR)/.programs/servers/bin:$(CURDIR)/.programs/clients/bin:$$PATH"

.PHONY: run test test-integration lint protos check-protos bench

run: .venv/installed
	$(BIN)/supervisor serve --apps examples/apps.toml

test: .venv/installed-dev
	$(BIN)/pytest -n 2

# Needs the programs that .ci/install-programs installs.
test-integration: .venv/installed-dev
	$(WITH_PROGRAMS) $(BIN)/pytest -o addopts= --timeout 900 tests/integration

lint: .venv/installed-dev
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

bench: .venv/installed-dev
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(WITH_PROGRAMS) $(BIN)/python -m benchmarks $(ONLY)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@ .venv/installed

# Generated code refuses a protobuf older than its generator, and apps may bring protobuf 4.25.
.venv-protoc/installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -q grpcio-tools==1.62.3 'setuptools<80'
	touch $@
