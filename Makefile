PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint demo bench peers

test: .venv/ready
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# make demo S3=s3://bucket/prefix uses that location instead of an embedded server.
demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo/run.py $(S3)

bench: .venv/ready peers
	$(BIN)/python -m benchmarks.read $(ARGS)

# The other loaders live apart: mosaicml-streaming also imports as `streaming`.
peers:
	PYTHON=$(PYTHON) benchmarks/install-peers .venv-peers

.venv/ready: EXTRA = dev
.venv-demo/ready: EXTRA = demo
.venv/ready .venv-demo/ready: setup.cfg constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -c constraints.txt -e '.[$(EXTRA)]'
	touch $@
