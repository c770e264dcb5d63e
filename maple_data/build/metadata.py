"""`--metadata`: a table of per-document columns, joined to the files."""

import dataclasses
import json
import logging
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from maple_core.errors import MapleError, UsageError
from maple_core.files import InputFile
from maple_core.terminal import counted
from maple_core.textfiles import read_rows
from maple_data.dataset.format.fields import COLUMN_NAMES
from maple_data.dataset.format.tables import FAILED, REMOVED, FileRecord

logger = logging.getLogger(__name__)

_KEYS = ("source", "path", "file", "filename", "file_name", "doc_id")
Metadata = dict[str, dict[str, Any]]


def _normalised(name: str) -> str:
    """macOS stores accents decomposed, and Windows writes backslashes."""
    return unicodedata.normalize("NFC", name.strip()).replace("\\", "/").removeprefix("./")


def read_metadata(path: str) -> Metadata:
    """Each row's other columns, by the file that its key column names."""
    table: Metadata = {}
    try:
        for row in read_rows(path, _KEYS):
            key = row.column(*_KEYS)
            if key is None or row.get(key) is None:
                raise row.error(f"names no file. Give it one of the columns {', '.join(_KEYS)}.")
            values = {
                name: value for name, value in row.values.items() if name != key and value not in (None, "")
            }
            if taken := [name for name in values if name in COLUMN_NAMES]:
                raise UsageError(
                    f"{row.where}: the dataset has its own column '{taken[0]}'. Rename this one."
                )
            values = {name: v.strip() if isinstance(v, str) else v for name, v in values.items()}
            values = json.loads(json.dumps(values, default=str))  # Parquet's dates become text.
            if table.setdefault(_normalised(str(row.values[key])), values) != values:
                raise row.error(f"gives {row.values[key]} other values than an earlier row does.")
        if not table:
            raise UsageError(f"{path} has no rows.")
    except MapleError as error:
        raise UsageError(f"--metadata: {error}") from None
    return table


def attach(files: Sequence[FileRecord], table: Metadata, found: Sequence[InputFile]) -> list[FileRecord]:
    """`files` with the table's values over their own. A row may give a source, a full path or a doc_id."""
    paths: Mapping[str, str] = {file.origin: file.path for file in found}
    unused, without_row, joined = set(table), 0, []
    for record in files:
        names = [
            _normalised(name) for name in (record.source, paths.get(record.origin, ""), record.doc_id) if name
        ]
        name = next((name for name in names if name in table), None)
        unused.difference_update(names)
        if name is not None and record.status != REMOVED:
            metadata = json.dumps(json.loads(record.metadata) | table[name], sort_keys=True)
            record = dataclasses.replace(record, metadata=metadata)
        without_row += record.metadata == "{}" and record.status not in (FAILED, REMOVED)
        joined.append(record)
    if unused:
        rows = counted(len(unused), "row of --metadata matches", "rows of --metadata match")
        logger.warning("%s no file, such as '%s'.", rows, min(unused))
    if without_row:
        logger.warning("%s no row in --metadata.", counted(without_row, "file has", "files have"))
    return joined
