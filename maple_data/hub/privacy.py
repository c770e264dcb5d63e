"""Keeping the builder's machine and credentials out of what is uploaded."""

import re
from collections.abc import Iterable, Iterator

import pyarrow as pa

from maple_data.hub.errors import HubError

# Error texts quote paths and addresses, and the other two describe the input's place and times.
_PRIVATE_COLUMNS = ("detail", "stamp", "origin")

_SECRETS = {
    "an access token": re.compile(r"\bhf_[A-Za-z0-9]{30,}"),
    "a signed URL": re.compile(
        r"[?&](x-amz-\w+|x-goog-\w+|signature|sig|token|access_token)=|://[^/\s\"]+:[^/\s\"]+@", re.IGNORECASE
    ),
    "a bucket's name": re.compile(r"\b(s3a?|gc?s|az|abfss?|oss)://"),
    # At the start of a name, or of a string within JSON.
    "an absolute path": re.compile(r'^(/|[A-Za-z]:\\)|file://|"(/|[A-Za-z]:\\)[^"]*\.pdf"', re.IGNORECASE),
}


def scrubbed(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The files table or the ledger, with the private columns emptied."""
    for batch in batches:
        columns = {
            name: pa.repeat("", len(batch)) if name in _PRIVATE_COLUMNS else batch[name]
            for name in batch.schema.names
        }
        yield pa.RecordBatch.from_pydict(columns, batch.schema)


def refuse_secrets(files: Iterable[pa.RecordBatch]) -> None:
    """Names and metadata are the user's data, so they are never changed here: the push stops instead."""
    for batch in files:
        for row in batch.select(["doc_id", "source", "metadata"]).to_pylist():
            if what := _secret_in(row["source"]):
                raise HubError(
                    f"The name of document {row['doc_id'][:12]} holds {what}, so nothing was uploaded. Make"
                    " the dataset with plain, relative names."
                )
            if what := _secret_in(row["metadata"]):
                raise HubError(
                    f"The metadata of '{row['source']}' holds {what}, so nothing was uploaded. Build again"
                    " with --metadata that gives the column another value: pages already built are reused."
                )


def _secret_in(text: str) -> str | None:
    return next((what for what, pattern in _SECRETS.items() if pattern.search(text)), None)
