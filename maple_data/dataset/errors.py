"""The errors of reading and writing datasets."""

from maple_core.errors import MapleError


class DatasetError(MapleError):
    """A dataset cannot be opened, read or written."""


class DamagedDataset(DatasetError):
    """Stored bytes are missing, or are not the ones that were written."""
