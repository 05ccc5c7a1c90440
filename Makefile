PYTHON ?= python3
BIN := .venv/bin
# Many tests wait for a child process or a time limit, so in `make test` two workers share a core.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(2 * os.cpu_count(), 16))')
PYTEST := $(BIN)/pytest --dist worksteal
NPM := npm install --silent --no-package-lock --no-fund --no-audit --prefix
CONDA := micromamba create --quiet --yes --override-channels --channel conda-forge --prefix

# Without cached bytecode, every worker would compile pytest's plugins and the tests anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup natives cluster demo test test-all test-natives test-cluster lint bench

setup: .venv/.dev

.venv/.dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv/.bench: .venv/.dev
	$(BIN)/python -m pip install --quiet --editable '.[dev,bench]'
	touch $@

# Delete .natives to move on to a Codex that was released since.
natives: .venv/.natives .natives/.installed .natives/.acp-adapters .natives/.llama \
	.natives/.typescript .natives/.clients .natives/smollm/model.gguf

.venv/.natives: .venv/.dev
	$(BIN)/python -m pip install --quiet --editable '.[dev,natives]'
	touch $@

.natives/.installed: Makefile
	$(NPM) .natives/codex-0.124.0 @openai/codex@0.124.0
	$(NPM) .natives/codex-0.125.0 @openai/codex@0.125.0
	$(NPM) .natives/codex-newest @openai/codex@latest
	$(NPM) .natives/opencode opencode-ai@1.19.5
	$(NPM) .natives/gemini @google/gemini-cli@0.72.0
	$(NPM) .natives/acp-schema @agentclientprotocol/sdk@2.12.1
	$(NPM) .natives/mcp @modelcontextprotocol/server-everything@2026.8.31 \
		@modelcontextprotocol/server-filesystem@2026.8.31
	touch $@

# The official ACP adapters need Node 22 or newer. Under an older one, npm picks old releases.
.natives/.acp-adapters: Makefile
	$(CONDA) .natives/node nodejs=24
	PATH="$(CURDIR)/.natives/node/bin:$$PATH" $(NPM) .natives/acp-adapters \
		@agentclientprotocol/codex-acp@2.13.0 @agentclientprotocol/claude-agent-acp@0.117.1
	touch $@

# json-schema-to-typescript needs the newer Node too. Release 16 is what users of Node 20 get.
.natives/.typescript: Makefile | .natives/.acp-adapters
	PATH="$(CURDIR)/.natives/node/bin:$$PATH" $(NPM) .natives/typescript \
		json-schema-to-typescript@18.2.0 typescript@7.1.2 @types/node@20.19.43 ajv@8.21.0
	$(NPM) .natives/json2ts-16 json-schema-to-typescript@16.0.0
	touch $@

# The clients of the HTTP and ACP fronts. Schemathesis has an environment of its own, because its
# plugin would slow down each start of pytest.
.natives/.clients: Makefile | .natives/.acp-adapters
	PATH="$(CURDIR)/.natives/node/bin:$$PATH" $(NPM) .natives/clients \
		@ag-ui/client@1.0.5 acpx@0.19.1
	$(PYTHON) -m venv .natives/schemathesis
	.natives/schemathesis/bin/pip install --quiet schemathesis==4.32.5
	touch $@

.natives/.llama: Makefile
	$(CONDA) .natives/llama 'llama.cpp=9222=cpu*'
	touch $@

# For several files at once, `hf` first lists the repository, which not every mirror can do.
# The result gets its name last, so that a conversion that was cut short is done again.
.natives/smollm/model.gguf: tests/local_model/convert.py | .venv/.natives
	for file in config.json model.safetensors tokenizer.json tokenizer_config.json; do \
		$(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct $$file \
			--local-dir $(@D)/source || exit; \
	done
	$(BIN)/python $< $(@D)/source $@.part
	mv $@.part $@

cluster: setup .natives/.cluster

.natives/.cluster: Makefile
	$(CONDA) .natives/cluster postgresql=18 temporalio-cli=1.7
	touch $@

demo: setup
	$(BIN)/harness-host demo

test: setup
	$(PYTEST) -n $(WORKERS) -m 'not (natives or repeat or slow or cluster)'

test-all: natives test
	$(PYTEST) -n auto -m '(natives or repeat or slow) and not cluster'

test-natives: natives
	$(PYTEST) -n auto -m 'natives and not cluster'

test-cluster: natives cluster
	$(PYTEST) -n 3 -m cluster

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python benchmarks/compare.py
	$(BIN)/python benchmarks/streams.py
	$(BIN)/python benchmarks/diffs.py
