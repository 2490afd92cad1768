VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed$(if $(CUDA),-cuda)
# Asked outside this folder, where .python-version would stop a pyenv that lacks 3.13.
PYTHON ?= $(shell cd / && python3 -c 'import sys; print(sys.executable)')

.PHONY: install demo flink test test-long lint pins

# CUDA=1 adds the CUDA libraries on a machine that has no NVIDIA driver.
install: $(INSTALLED)

$(INSTALLED): pyproject.toml scripts/install.py $(wildcard requirements/*.txt)
	@"$(PYTHON)" scripts/install.py $(VENV) $(if $(CUDA),--cuda)
	@touch $@

demo: install
	@$(BIN)/bertline run examples/support.yaml
	@printf '\nA few predictions:\n'
	@$(BIN)/bertline predict out/support \
		"I was charged twice for March" \
		"The app closes whenever I open a photo" \
		"Where is my parcel? It was due on Monday"
	@printf '\nNext:\n  %s\n  %s\n' \
		'$(BIN)/bertline predict out/support "a message of your own"' \
		'$(BIN)/bertline run --data YOUR_FILE.csv --out out/mine'

ARGS ?= examples/support.yaml --out out/flink
flink: install
	@$(BIN)/python -m scripts.flink run $(ARGS)

# xdist would start with the files that have the most tests, and so leave the slowest ones for last.
test: install
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not long" $(TESTS)

# Weeks of retraining, students, clusters on loopback, and the tokenizers on all public data.
test-long: install
	$(BIN)/pytest -n 2 --dist loadfile -m long $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the exact pins, at the latest releases that fit. cuda.txt and test.txt hold only what they add.
COMPILE := $(BIN)/uv pip compile --quiet --no-header --no-annotate \
	--python-version 3.13 --python-platform x86_64-manylinux_2_39
pins:
	$(COMPILE) --group pipeline --upgrade --output-file requirements/pipeline.txt
	$(COMPILE) --group serving --constraint requirements/pipeline.txt > requirements/serving.txt
	for group in cuda test; do \
		$(COMPILE) --group pipeline --group $$group --constraint requirements/pipeline.txt \
			| grep -vxFf requirements/pipeline.txt > requirements/$$group.txt || exit; \
	done
