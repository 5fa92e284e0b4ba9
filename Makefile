BIN := .venv/bin

.PHONY: quickstart test test-slow lint

quickstart: .venv/has-pipeline
	@$(BIN)/ct2 run quickstart $(ARGS)

test: .venv/has-dev
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

test-slow: .venv/has-dev
	$(BIN)/pytest -m slow $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/has-%: pyproject.toml .python-version
	@infra/create-venv.sh
	@echo "Installing ct2[$*] into .venv, which takes a few minutes."
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
