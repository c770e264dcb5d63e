"""Temporary: this module has moved."""

# ruff: noqa
from maple_data.dataset.format.tables import (
    choose_primaries as elect_primaries,
    primary_files as live_documents,
    stored_bytes,
)
from maple_data.dataset.writing.transaction import Transaction

publish = Transaction.publish
