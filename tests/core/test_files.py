import glob
import os
import random

import fsspec
import pytest

from maple_core.files import find_files


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x")


def sources(location, **options):
    return [file.source for file in find_files(str(location), **options).files]


def test_hidden_files_are_skipped_unless_asked_for(tmp_path):
    make(tmp_path, "a.txt", ".b.txt", "d/.cache/c.txt", "__MACOSX/d.txt")
    assert sources(tmp_path) == sources(tmp_path / "**/*.txt") == ["a.txt"]
    assert sources(tmp_path / "**/.cache/*") == ["d/.cache/c.txt"]
    assert len(sources(tmp_path, skip=lambda path: False)) == 4


@pytest.mark.parametrize("pattern", ["", "**", "**/*.txt"])
def test_links_are_followed_and_each_folder_is_entered_once(tmp_path, pattern):
    make(tmp_path, "in/real/a.txt", "outside/b.txt")
    for name, target in {"alias": "real", "loop": ".", "real/up": "..", "out": "../outside"}.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert sources(tmp_path / "in" / pattern) == ["alias/a.txt", "out/b.txt"]
    assert sources(tmp_path / "in" / pattern, canonical=True) == ["out/b.txt", "real/a.txt"]


def test_globs_match_what_the_standard_library_matches(tmp_path, monkeypatch):
    rng = random.Random(0)
    folders = ["a", "ab", "b c", ".h"]
    make(
        tmp_path,
        *(os.path.join(*rng.choices(folders, k=n % 4), rng.choice(["x.md", "y.txt"])) for n in range(80)),
    )
    monkeypatch.chdir(tmp_path)
    for _ in range(100):
        parts = rng.choices(["*", "**", "a*", "a", "?b", "[ab]*"], k=rng.randrange(3))
        pattern = "/".join([*parts, rng.choice(["*", "*.md", "?.txt"])])
        found = find_files(pattern, lambda path, matched: matched).files
        assert {file.path for file in found} == set(
            filter(os.path.isfile, glob.glob(pattern, recursive=True))
        )


def test_unwanted_files_are_reported_for_folders_and_urls(tmp_path):
    make(tmp_path, "d/a.txt", "b.png")
    remote = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{remote}/d/a.txt": b"x", f"{remote}/b.png": b"x"})
    for location in (str(tmp_path), remote):
        listing = find_files(location, lambda path, matched: path.endswith(".txt"))
        assert [(f.path, f.source, f.size) for f in listing.files] == [(f"{location}/d/a.txt", "d/a.txt", 1)]
        assert listing.ignored == [f"{location}/b.png"]
        assert sources(f"{location}/**/*.txt") == ["d/a.txt"]
        assert sources(f"{location}/missing") == []


@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
def test_a_folder_that_cannot_be_listed_is_reported(tmp_path, monkeypatch, pattern):
    make(tmp_path, "a.txt", "locked/b.txt")
    scandir = os.scandir

    def refuse(path):  # Permissions would not stop root.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    listing = find_files(str(tmp_path / pattern))
    assert [file.source for file in listing.files] == ["a.txt"]
    assert [(f.source, "Permission denied" in f.error) for f in listing.unlisted] == [("locked", True)]
