"""Finding the PDFs that `--pdfs` names, from listings alone: no byte of a PDF is read."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import unquote, urlsplit

from maple_core.errors import MapleError, UsageError
from maple_core.files import (
    InputFile,
    escaped_name,
    find_files,
    is_glob,
    is_url,
    is_web,
    local_file,
    remote_file,
)
from maple_core.textfiles import content_suffix, read_lines

_LIST_SUFFIXES = (".txt", ".lst", ".list")


def find_pdfs(inputs: Sequence[str | os.PathLike[str]]) -> list[InputFile]:
    """Every PDF under the inputs, once each, sorted by source. An input with none is an error."""
    found: dict[str, InputFile] = {}
    for given in (os.fspath(each) for each in inputs):
        name = given.removeprefix("file://")
        files = _pdfs_in(os.path.expanduser(name))
        if not files:
            raise MapleError(
                f"There are no PDFs in {_without_query(given)}. Folders are searched for *.pdf, in any case."
            )
        for file in files:
            found.setdefault(file.path, file)
    places = Counter(file.origin for file in found.values() if is_web(file.path))
    if repeated := [file for file in found.values() if is_web(file.path) and places[file.origin] > 1]:
        raise UsageError(
            f"{_without_query(repeated[0].path)} is given more than once, differing only in its signature."
        )
    return sorted(found.values(), key=lambda file: (file.source, file.path))


def local_roots(files: Iterable[InputFile]) -> list[str]:
    """The folders that the local files' sources are relative to."""
    local = (file for file in files if not is_url(file.path))
    return sorted({file.path.rsplit("/", file.source.count("/") + 1)[0] or "/" for file in local})


def _without_query(path: str) -> str:
    return path.partition("?")[0] if is_web(path) else path


def _is_pdf_name(path: str) -> bool:
    name = posixpath.basename(path)
    return name.lower().endswith(".pdf") and not name.startswith("._")  # macOS's metadata files


def _pdfs_in(name: str) -> list[InputFile]:
    if not (is_url(name) or is_glob(name) or os.path.lexists(name)):
        raise UsageError(f"--pdfs {name} does not exist.")
    is_list = content_suffix(_without_query(name)) in _LIST_SUFFIXES
    if is_list and (is_url(name) or not (is_glob(name) or os.path.isdir(name))):
        return list(_read_list(name))
    if is_web(name):
        return [remote_file(name, posixpath.basename(unquote(urlsplit(name).path)) or "document.pdf")]
    return _search(name.rstrip("/") if is_glob(name) and not is_url(name) else name)


def _search(location: str) -> list[InputFile]:
    listing = find_files(location, lambda path, _: _is_pdf_name(path), skip=lambda _: False, canonical=True)
    return listing.files + listing.unlisted


def _listed_folder(folder: str, root: str) -> Iterator[InputFile]:
    """A folder's PDFs, named as the list spells the folder."""
    for file in _search(folder):
        path = folder + file.path.removeprefix(os.path.realpath(folder))
        yield replace(file, path=path, source=escaped_name(os.path.relpath(path, root)))


def _read_list(listing: str) -> Iterator[InputFile]:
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
            yield from _listed_folder(path, root) if os.path.isdir(path) else [local_file(path, root)]
    # Without the bucket or host, which a published dataset must not reveal.
    sources = [unquote(urlsplit(url).path)[1:] if is_web(url) else url.split("/", 3)[-1] for url in urls]
    with ThreadPoolExecutor(16) as threads:
        for start in range(0, len(urls), 1024):
            yield from threads.map(remote_file, urls[start : start + 1024], sources[start : start + 1024])
