PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
DEMO := .venv-demo
DEV := .venv

# Every test and every process that it starts would compile the sources anew.
unexport PYTHONDONTWRITEBYTECODE

# The manual's code and the scripts in examples/, run as a reader would run them.
DOCS := tests/examples tests/test_docs.py tests/test_tutorial.py tests/test_wheel.py
# Tests that train transformers' models, on one rank and on two, and Ray on two nodes.
TRAINERS := tests/adapters/hf/for_model tests/adapters/hf/with_packing tests/adapters/hf/test_two_ranks.py tests/adapters/test_ray.py

# Tests that run again on each set of versions in .ci/versions/, and then those for one set alone.
SHORT := \
	tests/test_versions.py \
	tests/adapters/hf/for_model \
	tests/adapters/hf/with_packing \
	tests/chat/test_format.py
SHORT_oldest := \
	tests/tokens/test_description.py \
	tests/read/test_hub.py \
	tests/read/test_source.py
SHORT_bridge := \
	tests/adapters/hf/test_images.py \
	tests/adapters/test_megatron_settings.py \
	tests/chat/test_loading.py
# Video processors need torchvision. Its build does not match a CPU's torch, so it is kept away from the other tests.
WITH_TORCHVISION := PYTHONPATH="$(abspath $(DEV)/versions/video):$(abspath tests/support/cpu_torchvision)"

# Tests that start no trainer, cluster or server, and sweep no templates. Together they take under a minute.
QUICK := \
	tests/test_pipeline.py tests/test_fields.py tests/test_values.py \
	tests/formats tests/read tests/decontamination --ignore tests/formats/test_limits.py --ignore tests/read/test_hub.py \
	--ignore tests/formats/columns/test_extras.py \
	$(addprefix tests/tokens/test_,chunks.py encoder.py mask.py overflow.py truncate.py) \
	tests/template/test_rule.py tests/chat/test_history.py tests/chat/test_transforms.py \
	tests/corpus/preparation/test_prepare.py $(addprefix tests/corpus/test_,deduplicate.py mix.py phases.py split.py) \
	tests/batching/test_collate.py tests/batching/test_dataset.py tests/batching/test_bin_packing.py \
	tests/batching/test_trees.py \
	tests/recipe tests/cli/test_messages.py tests/cli/test_step.py

.PHONY: demo lint types test test-code test-quick test-docs test-trainers test-older test-video test-tunix sweep bench
.PRECIOUS: $(DEV)/versions/%/ready

demo: $(DEMO)/ready
	$(DEMO)/bin/python examples/demo.py "$(or $(DATA),examples/chats.jsonl)" --model "$(MODEL)"
	$(if $(DATA),,$(DEMO)/bin/turnpack build examples/recipe.yaml)

test-older: test-video test-tunix test-oldest test-bridge

test-quick: lint
	$(DEV)/bin/pytest -q -n 2 --dist loadfile $(QUICK)

# mypy uses one core, so it runs beside pytest.
test: lint
	$(MAKE) --no-print-directory --jobs 2 types test-code

lint: $(DEV)/ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .

types: $(DEV)/ready
	$(DEV)/bin/mypy

test-code: $(DEV)/ready
	$(DEV)/bin/pytest -q -n 2 --dist loadfile $(addprefix --ignore ,$(DOCS) $(TRAINERS))

test-docs: $(DEV)/ready
	$(DEV)/bin/pytest -q -n 2 --dist loadfile $(DOCS)

test-trainers: $(DEV)/ready
	$(DEV)/bin/pytest -q -n 2 --dist loadfile $(TRAINERS)

test-video: $(DEV)/versions/video/ready
	$(WITH_TORCHVISION) $(DEV)/bin/pytest -q -n 2 --dist loadfile -k video tests/media tests/adapters/hf/test_clips.py

test-tunix: $(DEV)/versions/tunix/ready
	PYTHONPATH="$(abspath $(<D))" $(DEV)/bin/pytest -q -n 2 -W ignore::DeprecationWarning tests/adapters/test_tunix*.py

test-%: $(DEV)/versions/%/ready
	PYTHONPATH="$(abspath $(<D))" $(DEV)/bin/pytest -q -n 2 --dist loadfile $(SHORT) $(SHORT_$*)

sweep: $(DEV)/versions/video/ready
	$(DEV)/bin/pytest -q -n 2 -o python_files='sweep_*.py'
	$(WITH_TORCHVISION) $(DEV)/bin/pytest -q tests/media/sweep_processors.py

bench: $(DEV)/ready
	$(DEV)/bin/python -m benchmarks $(DATA) $(if $(TOKENIZERS),--tokenizers $(TOKENIZERS))

$(DEMO)/ready: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install -q -e .
	touch $@

# Megatron's own dependencies need a GPU and its wheels ask for Python 3.12, so it gets a folder of its own.
$(DEV)/ready: pyproject.toml Makefile
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install -q "pip>=25.1"
	$(DEV)/bin/pip install -q --group dev -e ".[torch,jax,ray,images,audio,video]"
	$(DEV)/bin/pip install -q --upgrade --target $(DEV)/megatron --no-deps --ignore-requires-python \
		--python-version 3.12 --only-binary :all: megatron-core==0.21.0 megatron-bridge==0.8.0
	touch $@

# Other versions go in a folder that is laid over the environment, so that torch and JAX are installed only once.
$(DEV)/versions/%/ready: .ci/versions/%.txt $(DEV)/ready
	rm -rf $(@D)
	$(DEV)/bin/pip install -q --no-deps --target $(@D) -r $<
	touch $@
