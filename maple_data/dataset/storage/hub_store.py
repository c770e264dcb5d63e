"""A dataset on the Hugging Face hub: pinned to one commit, and fetched a file at a time."""

import re
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import errors, hf_hub_download
from huggingface_hub.utils import disable_progress_bars, httpx

from maple_data.dataset.errors import DatasetError
from maple_data.dataset.layout import MANIFEST
from maple_data.dataset.storage.hub_errors import describe, retry_hub, status_of
from maple_data.dataset.storage.store import Store

_URL = re.compile(r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>.+?))?/?")
# The client already tries a download six times.
_ATTEMPTS = 3


class HubStore(Store):
    """Read-only. Files stay in the hub client's cache, where other processes and later runs find them."""

    def __init__(self, url: str, pin: bool = True) -> None:
        """With `pin`, the revision in `url` gives way to the commit that it names now."""
        match = _URL.fullmatch(url)
        if match is None:
            raise DatasetError(f"{url} is not of the form hf://datasets/user/name[@revision].")
        self._repo, self._revision = match["repo"], unquote(match["revision"] or "main")
        self._fetched: dict[str, Path] = {}
        if pin:
            try:
                # The cache keeps files under snapshots/<commit>/, so this pins the revision offline too.
                self._revision = self.local_path(MANIFEST).parent.name
            except FileNotFoundError:
                raise DatasetError(
                    f"{url} is not a MAPLE dataset, or its first push has not finished: it has no {MANIFEST}."
                ) from None
        super().__init__(f"hf://datasets/{self._repo}@{self._revision}")

    def local_path(self, name: str) -> Path:
        path = self._fetched.get(name)
        if path is None or not path.exists():  # The cache may be emptied during a long run.
            path = self._fetched[name] = self._fetch(name)
        return path

    def _fetch(self, name: str) -> Path:
        def download() -> str:
            return str(hf_hub_download(self._repo, name, repo_type="dataset", revision=self._revision))

        try:
            # A bar for each shard would break into the trainer's own.
            with disable_progress_bars("huggingface_hub"):
                return Path(retry_hub(download, _ATTEMPTS))
        except errors.RemoteEntryNotFoundError:
            raise FileNotFoundError(name) from None
        except errors.RevisionNotFoundError as error:
            raise DatasetError(
                f"{self._repo} has no revision {self._revision}. Give a branch, a tag or a commit."
            ) from error
        except (OSError, httpx.HTTPError, errors.HFValidationError) as error:
            if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or (
                status_of(error) in (401, 403)
            ):
                raise DatasetError(
                    f"The hub has no dataset {self._repo} that you may read. Check the name; if it is"
                    " private or gated, run `hf auth login`."
                ) from error
            raise DatasetError(
                f"Cannot fetch {name} of {self._repo}: {describe(error)}. Files already fetched are kept,"
                " so run the same command again once that has passed."
            ) from error

    def _resolve(self, name: str) -> tuple[None, str]:
        raise DatasetError(
            f"{self.location} is read-only here. Build or change a local copy, then `maple-data push` it."
        )
