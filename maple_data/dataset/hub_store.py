"""A dataset on the Hugging Face hub: pinned to one commit, and fetched a file at a time."""

import re
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import errors, hf_hub_download

from maple_data.dataset.errors import DatasetError
from maple_data.dataset.store import Store

_URL = re.compile(r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>.+?))?/?")


class HubStore(Store):
    def __init__(self, url: str) -> None:
        match = _URL.fullmatch(url)
        if match is None:
            raise DatasetError(f"{url} is not of the form hf://datasets/user/name[@revision].")
        super().__init__(url)
        self._repo, self._revision = match["repo"], unquote(match["revision"] or "main")
        self._paths: dict[str, Path] = {}
        try:
            with self._errors("fetch", "manifest.json"):
                # The cache keeps files under snapshots/<commit>/, so this pins the revision offline too.
                self._revision = self.local_path("manifest.json").parent.name
        except FileNotFoundError:
            raise DatasetError(f"{url} is not a MAPLE dataset: it has no manifest.json.") from None
        self.location = f"hf://datasets/{self._repo}@{self._revision}"

    def local_path(self, name: str) -> Path:
        if name not in self._paths:
            try:
                path = hf_hub_download(self._repo, name, repo_type="dataset", revision=self._revision)
            except errors.RemoteEntryNotFoundError:
                raise FileNotFoundError(name) from None
            except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
                raise DatasetError(
                    f"The hub has no dataset {self._repo} at revision {self._revision}. "
                    "Check the name; if it is private, run `hf auth login`."
                ) from error
            except errors.LocalEntryNotFoundError as error:
                raise DatasetError(f"Cannot fetch {name} of {self._repo} from the hub: {error}") from error
            self._paths[name] = Path(path)
        return self._paths[name]

    def _resolve(self, name: str) -> tuple[None, str]:
        raise DatasetError(
            f"{self.location} is read-only here. Build or change a local copy, then `maple-data push` it."
        )
