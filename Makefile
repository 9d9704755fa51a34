PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
DEMO := .venv-demo
DEV := .venv

.PHONY: demo test bench

demo: $(DEMO)/ready
	$(DEMO)/bin/python examples/demo.py "$(or $(DATA),examples/chats.jsonl)" --model "$(MODEL)"

test: $(DEV)/ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/pytest -q -n 2 --dist loadfile

bench: $(DEV)/ready
	$(DEV)/bin/python -m benchmarks $(DATA)

$(DEMO)/ready: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install -q -e .
	touch $@

# Megatron's own dependencies need a GPU and its wheels ask for Python 3.12, so it gets a folder of its own.
$(DEV)/ready: pyproject.toml Makefile
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install -q "pip>=25.1"
	$(DEV)/bin/pip install -q --group dev -e ".[torch,jax,ray,images]"
	$(DEV)/bin/pip install -q --upgrade --target $(DEV)/megatron --no-deps --ignore-requires-python \
		--python-version 3.12 --only-binary :all: megatron-core==0.21.0 megatron-bridge==0.8.0
	touch $@
