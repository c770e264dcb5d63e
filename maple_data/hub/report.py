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
    """What a call of `push` did. After a dry run, the counts are what it would have done."""

    repo_id: str
    """The repository, as `user/name`."""
    url: str
    """The repository's page on the hub."""
    revision: str | None
    """The commit to pin. None after a dry run."""
    public: bool
    """Whether everyone may read it."""
    dry_run: bool
    """Whether this was a dry run, which writes nothing to the hub."""
    pages: int
    """Pages in the dataset."""
    files: int
    """Files of the whole dataset on the hub."""
    bytes: int
    """The total size of `files`."""
    uploaded_files: int
    """Files that the hub lacked."""
    uploaded_bytes: int
    """The total size of `uploaded_files`."""
    deleted_files: int
    """Files of an earlier push that the dataset no longer needs."""
    commits: int
    """Commits made. 0 if the hub was already up to date."""
    limits: list[Limit]
    """How much of each of the hub's limits the push uses."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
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
