"""A worker's access to an input file: a local path, and the hash of the bytes behind it."""

import contextlib
import errno
import hashlib
import tempfile

import fsspec

from maple_core.errors import MapleError
from maple_core.files import InputFile, is_url, local_file
from maple_data.pages.outcome import PdfError


def check_size(size: int, max_file_mb: float) -> None:
    if size > max_file_mb * 1e6:
        raise PdfError("too_large", f"The file is larger than max_file_mb, {max_file_mb:g} MB.")


class Fetcher:
    """Remembers the last file, since consecutive pages and jobs often come from the same one."""

    def __init__(self, max_file_mb: float) -> None:
        self._max_file_mb, self._copy = max_file_mb, contextlib.ExitStack()
        self._last: tuple[InputFile, str, str] | None = None

    def identify(self, file: InputFile) -> tuple[str, str]:
        """A path that this machine's processes can open, and the doc_id. Raises PdfError."""
        if self._last is None or self._last[0] != file:
            self.close()
            path = self._download(file.path) if is_url(file.path) else file.path
            try:
                with open(path, "rb") as stream:
                    self._last = file, path, hashlib.file_digest(stream, "sha256").hexdigest()
            except OSError as error:
                raise PdfError("unreadable", f"{error.strerror}.") from None
        return self._last[1:]

    def locate(self, file: InputFile, doc_id: str) -> str:
        """The path, after making sure that the bytes are still `doc_id`'s. Raises PdfError."""
        if not is_url(file.path):
            listed, file = file, local_file(file.path)
            if (file.size, file.stamp) == (listed.size, listed.stamp):
                return file.path
        path, found = self.identify(file)
        if found != doc_id:
            raise PdfError("changed", "The file changed during the build. Run the same command again.")
        return path

    def close(self) -> None:
        self._copy.close()
        self._last = None

    def _download(self, url: str) -> str:
        copy = self._copy.enter_context(tempfile.NamedTemporaryFile(prefix="maple-", suffix=".pdf"))  # noqa: SIM115
        try:
            filesystem, path = fsspec.core.url_to_fs(url)
            # A block size of 0 streams from web servers, which need not support ranges.
            options = {"block_size": 0} if url.startswith("http") else {}
            with filesystem.open(path, "rb", **options) as remote:
                while block := remote.read(2**23):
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
        return copy.name
