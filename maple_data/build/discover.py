"""Finding the PDFs that `--pdfs` names, from listings alone: no byte of a PDF is read."""

import glob
import hashlib
import itertools
import os
import posixpath
import re
import stat
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import fsspec
from fsspec.utils import glob_translate

from maple_core.errors import MapleError, UsageError
from maple_core.textfiles import content_suffix, read_lines
from maple_data.dataset.tables import escaped_name

_LIST_SUFFIXES = (".txt", ".lst", ".list")
# The parameters with which S3, Google Cloud, Azure and CloudFront sign an address.
_SIGNING = re.compile(
    r"(x-(amz|goog)-[\w-]+|signature|expires|\w*access(key)?id|policy|key-pair-id|sig|s[tepvr]|spr|sk\w+)=",
    re.IGNORECASE,
)
_STAMP_KEYS = (
    "ETag",
    "etag",
    "md5Hash",
    "blob_id",
    "LastModified",
    "last_modified",
    "Last-Modified",
    "mtime",
)


@dataclass(frozen=True, slots=True)
class InputFile:
    path: str
    """An absolute path or a URL."""
    source: str
    """The name that the dataset records."""
    size: int = 0
    stamp: str = ""
    """Changes when the file does. Empty if the server gives nothing of the kind."""
    error: str = ""

    @property
    def origin(self) -> str:
        """Identifies the place without revealing it. A URL's signature changes, so it is left out."""
        place = self.path
        if _is_web(place):
            place, _, query = place.partition("?")
            place += "".join(f"&{part}" for part in query.split("&") if part and not _SIGNING.match(part))
        return hashlib.sha256(os.fsencode(place)).hexdigest()[:24]


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][\w+.:-]*://", path) is not None


def _is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def find_pdfs(inputs: Sequence[str | os.PathLike[str]]) -> list[InputFile]:
    """Every PDF under the inputs, once each, sorted by source. An input with none is an error."""
    found: dict[str, InputFile] = {}
    for given in (os.fspath(each) for each in inputs):
        name = given.removeprefix("file://")
        files = list(_remote(name) if is_url(name) else _local(os.path.expanduser(name)))
        if not files:
            raise MapleError(
                f"There are no PDFs in {_shown(given)}. Folders are searched for *.pdf, in any case."
            )
        for file in files:
            found.setdefault(file.path, file)
    places = Counter(file.origin for file in found.values() if _is_web(file.path))
    if twins := [file for file in found.values() if _is_web(file.path) and places[file.origin] > 1]:
        raise UsageError(f"{_shown(twins[0].path)} is given more than once, differing only in its signature.")
    return sorted(found.values(), key=lambda file: (file.source, file.path))


def local_roots(files: Iterable[InputFile]) -> list[str]:
    """The folders that the local files' sources are relative to."""
    local = (file for file in files if not is_url(file.path))
    return sorted({file.path.rsplit("/", file.source.count("/") + 1)[0] or "/" for file in local})


def _shown(path: str) -> str:
    return path.partition("?")[0] if _is_web(path) else path


def _is_pdf_name(path: str) -> bool:
    name = posixpath.basename(path)
    return name.lower().endswith(".pdf") and not name.startswith(
        "._"
    )  # macOS leaves ._ files beside real ones.


def _glob_root(pattern: str) -> str:
    return posixpath.dirname(re.split(r"[*?[]", pattern)[0])


def _local(name: str) -> Iterator[InputFile]:
    if os.path.isdir(name):
        root = os.path.realpath(name)
        yield from _walk(root, root, set())
    elif os.path.lexists(name) and content_suffix(name) in _LIST_SUFFIXES:
        yield from _listed(name)
    elif os.path.lexists(name):
        yield local_file(os.path.join(os.path.realpath(os.path.dirname(name)), os.path.basename(name)))
    elif re.search(r"[*?[]", name):
        yield from _matching(name)
    else:
        raise UsageError(f"--pdfs {name} does not exist.")


def _matching(pattern: str) -> Iterator[InputFile]:
    """The PDFs that match, and those in folders that do. Python's own `**` follows links without end."""
    given = _glob_root(pattern)
    root, parts = os.path.realpath(given), pattern[len(given) :].strip("/").split("/")
    fixed = list(itertools.takewhile(lambda part: "**" not in part, parts))
    try:
        whole = re.compile(glob_translate("/".join(parts)))
    except ValueError as error:
        raise UsageError(f"--pdfs {pattern}: {error}") from None
    seen: set[tuple[int, int]] = set()
    for match in sorted(glob.glob("/".join(fixed), root_dir=root)) if fixed else [""]:
        path = os.path.normpath(os.path.join(root, match))
        files = (
            _walk(path, root, seen) if os.path.isdir(path) else [local_file(path, root)] * _is_pdf_name(path)
        )
        for file in files:
            relative = PurePosixPath(file.path).relative_to(root)
            if any(whole.match(str(place)) for place in (relative, *relative.parents[:-1])):
                yield file


def _walk(top: str, root: str, seen: set[tuple[int, int]]) -> Iterator[InputFile]:
    """Links to folders are followed last, and no folder is entered twice, so loops end."""
    folders = deque([top])
    while folders:
        folder = folders.popleft()
        try:
            status = os.stat(folder)
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            source = escaped_name(os.path.relpath(folder, root))
            yield InputFile(folder, source, error=f"The folder cannot be listed: {error.strerror}.")
            continue
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                folders.appendleft(entry.path)
            elif entry.is_symlink() and os.path.isdir(entry.path):
                folders.append(entry.path)
            elif _is_pdf_name(entry.name):
                yield local_file(entry.path, root)


def local_file(path: str, root: str | None = None) -> InputFile:
    source = escaped_name(os.path.basename(path) if root is None else path[len(root) :].lstrip("/"))
    try:
        status = os.stat(path)
    except OSError as error:
        return InputFile(path, source, error=f"{error.strerror}.")
    if not stat.S_ISREG(status.st_mode):
        return InputFile(path, source, error="It is not a regular file.")
    return InputFile(path, source, status.st_size, str(status.st_mtime_ns))


def _remote(url: str) -> Iterator[InputFile]:
    if content_suffix(_shown(url)) in _LIST_SUFFIXES:
        yield from _listed(url)
        return
    if _is_web(url):
        yield _remote_file(url, posixpath.basename(unquote(urlsplit(url).path)) or "document.pdf")
        return
    try:
        filesystem, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
        if filesystem.isfile(path):
            root, listing = posixpath.dirname(path), {path: filesystem.info(path)}
        else:
            root, listing = path.rstrip("/"), filesystem.find(path, detail=True)
            if not listing and re.search(r"[*?[]", path):
                root, listing = _glob_root(path), filesystem.glob(path, detail=True)
            listing = {
                key: info for key, info in listing.items() if _is_pdf_name(key) and info["type"] == "file"
            }
    except Exception as error:  # Each back end has errors of its own.
        raise MapleError(f"Cannot list {url}: {error}") from error
    # Keeping the URL's own beginning keeps a host or a revision that the back end's paths leave out.
    prefix = url.rstrip("/").rsplit("/", path.rstrip("/")[len(root) :].count("/"))[0]
    for key, info in listing.items():
        source = key[len(root) :].lstrip("/")
        yield InputFile(f"{prefix}/{source}", source, info["size"] or 0, _stamp(info))


def _stamp(info: dict[str, Any]) -> str:
    return next((str(info[key]).strip('"') for key in _STAMP_KEYS if info.get(key)), "")


def _remote_file(url: str, source: str) -> InputFile:
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
        info = filesystem.info(path)
    except Exception as error:
        # The message may hold the URL, which the dataset must not.
        return InputFile(url, source, error=f"It cannot be fetched ({type(error).__name__}).")
    return InputFile(url, source, info["size"] or 0, _stamp(info))


def _listed(listing: str) -> Iterator[InputFile]:
    """One path or URL a line. Sources are relative to the list's folder, or else to the paths' common one."""
    base = posixpath.dirname(listing) if is_url(listing) else os.path.realpath(os.path.dirname(listing))
    local, urls = [], []
    for line in read_lines(listing, file_names=True):
        entry = line.strip()
        if len(entry) > 1 and entry[0] == entry[-1] == '"':  # As "Copy as path" and spreadsheets write them.
            entry = entry[1:-1]
        if not entry or entry.startswith("#"):
            continue
        entry = os.path.expanduser(entry.removeprefix("file://"))
        path = entry if is_url(entry) else posixpath.join(base, entry)
        if is_url(path):
            urls.append(path)
        else:  # `find . > elsewhere/list.txt` gives paths relative to the working folder.
            here = not os.path.lexists(path) and os.path.lexists(entry)
            local.append(os.path.abspath(entry if here else path))
    if local:
        root = os.path.commonpath([os.path.dirname(path) for path in local])
        root = base if os.path.isabs(base) and os.path.commonpath([root, base]) == base else root
        for path in local:
            yield from _walk(path, root, set()) if os.path.isdir(path) else [local_file(path, root)]
    # Without the bucket or host, which a published dataset must not reveal.
    sources = [unquote(urlsplit(url).path)[1:] if _is_web(url) else url.split("/", 3)[-1] for url in urls]
    with ThreadPoolExecutor(16) as threads:
        for start in range(0, len(urls), 1024):
            yield from threads.map(_remote_file, urls[start : start + 1024], sources[start : start + 1024])
