VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo flink test test-long lint pins

install: $(INSTALLED)

$(INSTALLED): pyproject.toml scripts/install.py $(wildcard requirements/*.txt)
	@python3 scripts/install.py $(VENV)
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

test: install
	$(BIN)/pytest -n 2 --dist loadfile -m "not long" $(TESTS)

# Weeks of retraining, students, clusters on loopback, and the tokenizers on all public data.
test-long: install
	$(BIN)/pytest -n 2 --dist loadfile -m long $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the exact pins after a change to the dependencies in pyproject.toml.
COMPILE := .tools/bin/uv pip compile --quiet pyproject.toml --extra test --group no-compiler --no-header --no-annotate
pins:
	$(COMPILE) --python-version 3.10 --python-platform x86_64-manylinux_2_31 -o requirements/python-3.10.txt
	for python in 3.11 3.12 3.13; do \
		$(COMPILE) --python-version $$python --python-platform x86_64-manylinux_2_39 \
			-o requirements/python-$$python.txt || exit; \
	done
