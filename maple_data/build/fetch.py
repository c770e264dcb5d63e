"""A worker's access to an input file: a local path, and the hash of the bytes behind it."""

import errno
import hashlib
import tempfile
from typing import IO

import fsspec

from maple_core.errors import MapleError
from maple_core.files import InputFile, is_url, local_file
from maple_data.pages.outcome import PdfError


def check_size(size: int, max_file_mb: float) -> None:
    if size > max_file_mb * 1e6:
        raise PdfError("too_large", f"The file is larger than max_file_mb, {max_file_mb:g} MB.")


class Fetcher:
    """Keeps the last download, since consecutive jobs are often pages of one file."""

    def __init__(self, max_file_mb: float) -> None:
        self._max_file_mb = max_file_mb
        self._rehashed: tuple[InputFile, str] | None = None
        self._copy: IO[bytes] | None = None
        self._downloaded: tuple[InputFile, str] | None = None

    def identify(self, file: InputFile) -> tuple[str, str]:
        """A path that this machine's processes can open, and the doc_id. Raises PdfError."""
        if is_url(file.path):
            return self._fetch(file)
        try:
            with open(file.path, "rb") as stream:
                return file.path, hashlib.file_digest(stream, "sha256").hexdigest()
        except OSError as error:
            raise PdfError("unreadable", f"{error.strerror}.") from None

    def locate(self, file: InputFile, doc_id: str) -> str:
        """The path, after making sure that the bytes are still `doc_id`'s. Raises PdfError."""
        if is_url(file.path):
            path, found = self._fetch(file)
        else:
            path, now = file.path, local_file(file.path)
            if (now.size, now.stamp) == (file.size, file.stamp):
                return path
            if self._rehashed is None or self._rehashed[0] != now:  # Once, not for each page.
                self._rehashed = now, self.identify(file)[1]
            found = self._rehashed[1]
        if found != doc_id:
            raise PdfError("changed", "The file changed during the build. Run the same command again.")
        return path

    def close(self) -> None:
        if self._copy is not None:
            self._copy.close()
        self._copy = self._downloaded = None

    def _fetch(self, file: InputFile) -> tuple[str, str]:
        if self._copy is None or self._downloaded is None or self._downloaded[0] != file:
            self.close()
            self._copy = tempfile.NamedTemporaryFile(prefix="maple-", suffix=".pdf")  # noqa: SIM115
            self._downloaded = file, self._download(file.path, self._copy)
        return self._copy.name, self._downloaded[1]

    def _download(self, url: str, copy: IO[bytes]) -> str:
        digest = hashlib.sha256()
        try:
            filesystem, path = fsspec.core.url_to_fs(url)
            # A block size of 0 streams from web servers, which need not support ranges.
            options = {"block_size": 0} if url.startswith("http") else {}
            with filesystem.open(path, "rb", **options) as remote:
                while block := remote.read(2**23):
                    digest.update(block)
                    check_size(copy.tell() + copy.write(block), self._max_file_mb)
            copy.flush()
        except PdfError:
            raise
        except Exception as error:  # Each back end has errors of its own, and they may hold a signed URL.
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise MapleError(
                    f"The disk that holds {tempfile.gettempdir()} is full. Free some space or set TMPDIR."
                ) from None
            raise PdfError("unreadable", f"It cannot be fetched ({type(error).__name__}).") from None
        return digest.hexdigest()
