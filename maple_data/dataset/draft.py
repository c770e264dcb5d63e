"""Temporary: this module has moved."""

# ruff: noqa
import contextlib

from maple_data.dataset.format.manifest import new_manifest
from maple_data.dataset.writing.transaction import Transaction, existing_manifest, open_transaction


@contextlib.contextmanager
def hold(location):
    with open_transaction(location) as t:
        yield t.store, t.lease, t.existing


class Draft(Transaction):
    def __init__(self, store, lease, manifest):
        super().__init__(store, lease, manifest)
        if not manifest.tables:
            self.create(manifest)

    tidy = Transaction._clean_up

    def all_shards(self):
        return self._all_shards(True)

    def keys(self, *_):
        return self.resolve().keys

    def forget_damaged_shards(self, may_drop):
        self.drop_damaged_shards(may_drop)
        return len(self._dropped)
