"""What a push did, or would do, set against the hub's limits."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from posixpath import dirname
from typing import Any

from maple_core.terminal import byte_size, counted
from maple_data.hub.commits import FILES_PER_COMMIT


@dataclass(frozen=True)
class Limit:
    """How much of one of the hub's limits a push uses."""

    name: str
    value: int
    limit: int

    def __str__(self) -> str:
        show = byte_size if self.name.startswith("bytes") else "{:,}".format
        over = " (OVER)" if self.value > self.limit else ""
        return f"{self.name}: {show(self.value)} of {show(self.limit)}{over}"


@dataclass(frozen=True)
class PushReport:
    """`files` and `bytes` are the whole dataset on the hub; `uploaded_*` is the part that it lacked."""

    repo_id: str
    url: str
    revision: str | None
    """The commit to pin. None after a dry run."""
    public: bool
    dry_run: bool
    pages: int
    files: int
    bytes: int
    uploaded_files: int
    uploaded_bytes: int
    deleted_files: int
    commits: int
    limits: list[Limit]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        uploaded, deleted = ("Would upload", "delete") if self.dry_run else ("Uploaded", "deleted")
        change = (
            f"{uploaded} {counted(self.uploaded_files, 'file')} ({byte_size(self.uploaded_bytes)}) and"
            f" {deleted} {self.deleted_files:,}, in {counted(self.commits, 'commit')}."
        )
        lines = [
            f"{self.url} ({'public' if self.public else 'private'}): {counted(self.pages, 'page')} in"
            f" {self.files:,} files, {byte_size(self.bytes)}.",
            change if self.commits else "Already up to date.",
        ]
        if self.dry_run:
            lines += ["Against the hub's limits:", *(f"  {limit}" for limit in self.limits)]
        else:
            lines += [f"Over the hub's limits: {limit}" for limit in self.limits if limit.value > limit.limit]
            lines.append(f"Read it as hf://datasets/{self.repo_id}@{self.revision}")
        return "\n".join(lines)


def hub_limits(sizes: Mapping[str, int], commits: Sequence[int]) -> list[Limit]:
    """`sizes` has the bytes of each file of the dataset, and `commits` the number of files in each commit."""
    return [
        Limit("files in the repository", len(sizes), 100_000),
        Limit("files in a folder", max(Counter(map(dirname, sizes)).values()), 10_000),
        Limit("bytes in a file", max(sizes.values()), 200 * 10**9),
        Limit("files in a commit", max(commits, default=0), FILES_PER_COMMIT),
        Limit("commits, against an hour's", len(commits), 128),
    ]
