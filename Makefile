# Every target makes the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
# The version that the figures in docs/ were measured with. The package itself takes any recent one.
TORCH ?= torch==2.13.0
# The folder that .ci/fetch-data fills. Without it the recipes download their data, and the tests that need it skip.
HF_ZEROSHOT_DATA ?= ../shared/data
RUNS ?= runs/multi30k
export HF_ZEROSHOT_DATA

BIN := $(VENV)/bin
READY := $(VENV)/.installed
EOLE := .venv-eole
MULTI30K := $(wildcard $(HF_ZEROSHOT_DATA)/multi30k)
TRAIN := $(BIN)/hf-zeroshot train
SETTINGS = $(if $(MULTI30K),data.root=$(MULTI30K)) training.output_dir=$(@D)
ROOT := $(if $(MULTI30K),--root $(MULTI30K))
SYSTEMS := zs sra cl ot at ot_at crossconst
# For `make tatoeba`. MODEL names another start than init's own choice.
MINUTES ?= 20
TATOEBA := $(if $(wildcard $(HF_ZEROSHOT_DATA)/tatoeba-more),$(HF_ZEROSHOT_DATA),build/data)

.PHONY: install demo tatoeba test test-quick test-versions test-gpu gpu-check lint multi30k reproduce bench bench-scale
.SECONDARY:

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/hf-zeroshot demo --overwrite

build/data/tatoeba-more:
	.ci/fetch-data build/data tatoeba

build/tatoeba: | $(READY) $(TATOEBA)/tatoeba-more
	$(BIN)/python -m benchmarks.corpora tatoeba $(TATOEBA) $@

build/encoder.yaml: | build/tatoeba
	$(BIN)/hf-zeroshot init build/tatoeba --minutes $(MINUTES) $(if $(MODEL),--model $(MODEL)) --output $@

runs/encoder/results.json: | build/encoder.yaml
	$(TRAIN) build/encoder.yaml

tatoeba: runs/encoder/results.json
	printf '%s\n' 'Kannst du mir morgen helfen?' 'Können Sie mir morgen helfen?' 'Meine Schwester wohnt in einem kleinen Dorf.' \
	  | $(BIN)/hf-zeroshot translate runs/encoder --from de --to fr
	printf '%s\n' 'Ik heb vandaag geen tijd.' 'Mijn broer leest elke avond een boek.' \
	  | $(BIN)/hf-zeroshot translate runs/encoder --from nl --to de

test: $(READY)
	.ci/install-programs || echo "Without Chromium and gettext, the tests that need them will skip."
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-quick: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/unit

# The lowest transformers that pyproject.toml allows, and then the newest. Each goes in front of the environment's own.
ALLOWED := $(shell grep -o 'transformers>=[^"]*' pyproject.toml)
LOWEST := $(shell echo '$(ALLOWED)' | sed 's/>=/==/; s/,.*//')
test-versions: $(READY)
	for wanted in '$(LOWEST)' '$(ALLOWED)'; do \
	  rm -rf build/transformers && \
	  $(BIN)/pip install --quiet --no-deps --target build/transformers "$$wanted" && \
	  PYTHONPATH=$(CURDIR)/build/transformers $(BIN)/pytest --numprocesses 2 --dist worksteal || exit 1; \
	done

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

gpu-check: $(READY)
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('This torch sees no CUDA device.')"
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.large_model $(ROOT)
	$(BIN)/python -m benchmarks.memory $(ROOT)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/vulture

# A run's card is the last file that it writes, so a finished run is skipped and an unfinished one resumes.
$(RUNS)/zs/README.md $(RUNS)/best/README.md: | $(READY)
	$(TRAIN) recipes/multi30k/$(notdir $(@D)).yaml $(SETTINGS)

# Going on from ZS's stage one gives the same weights as running the recipe whole.
$(RUNS)/%/README.md: | $(RUNS)/zs/README.md
	$(TRAIN) recipes/multi30k/$*.yaml $(SETTINGS) training.continue_from=$(RUNS)/zs/checkpoint-2500

multi30k: $(RUNS)/zs/README.md $(RUNS)/ot_at/README.md $(RUNS)/best/README.md
	$(BIN)/hf-zeroshot compare $(^D) --output-dir $(RUNS)/comparison

reproduce: $(SYSTEMS:%=$(RUNS)/%/README.md)
	$(BIN)/hf-zeroshot compare $(^D) --output-dir $(RUNS)/comparison

$(EOLE)/.installed:
	$(PYTHON) -m venv $(EOLE)
	$(EOLE)/bin/pip install --quiet "$(TORCH)" eole==0.6.4 aiohttp
	touch $@

bench: $(READY) $(EOLE)/.installed runs/encoder/results.json
	$(BIN)/python -m benchmarks.training $(ROOT) --eole $(EOLE)/bin/python
	$(BIN)/python -m benchmarks.training_encoder $(ROOT)
	$(BIN)/python -m benchmarks.host_time $(ROOT)
	$(BIN)/python -m benchmarks.translation runs/encoder build/tatoeba/test.de-fr.de build/tatoeba/test.de-fr.fr
	$(BIN)/python -m benchmarks.serving runs/encoder build/tatoeba/test.de-fr.de --from de --to fr
	$(BIN)/python -m benchmarks.large_model $(ROOT)
	$(BIN)/python -m benchmarks.memory $(ROOT)

bench-scale: $(READY) $(RUNS)/zs/README.md
	$(BIN)/python -m benchmarks.scale --model $(RUNS)/zs
