# The hooks run the tools that `make install` puts in .venv, so their versions are those of constraints.txt.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^(maple_.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: reference
        name: regenerate docs/reference
        entry: .venv/bin/python docs/make_reference.py
        language: system
        files: ^(maple_.*|docs/make_reference)\.py$
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        types: [python]
        pass_filenames: false
        stages: [pre-push]

default_install_hook_types: [pre-commit, pre-push]
