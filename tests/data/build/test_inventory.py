"""Files are written `folder/name`, and their content is one letter."""

import dataclasses
import random

from maple_data.build.discover import InputFile
from maple_data.build.inventory import Inventory
from maple_data.build.plan import Piece, Units
from maple_data.dataset.publish import elect_primaries
from maple_data.dataset.tables import FileRecord


def take(published, files, roots=()):
    """The changes, and the paths that had to be read."""
    found = [
        InputFile(f"/{path}", path.partition("/")[2], 1, content) for path, content in sorted(files.items())
    ]
    inventory, present = Inventory(published, [], roots, False), {file.origin for file in found}
    unknown = [file for file in found if inventory.recall(file, present) is None]
    inventory.add(FileRecord(f.source, f.stamp, 1, size=1, stamp=f.stamp, origin=f.origin) for f in unknown)
    return inventory.changes(found, present), [file.path for file in unknown]


def table(changes):
    return sorted((file.source, file.doc_id, file.status) for file in changes.files)


def test_a_moved_folder_is_not_read_again_and_its_changed_file_is_replaced():
    before, _ = take([], {"old/a": "A", "old/b": "B"})
    after, read = take(before.files, {"new/a": "A", "new/b": "C"})
    assert read == ["/new/b"]
    assert table(after) == [("a", "A", "primary"), ("b", "C", "primary")]
    assert (after.replaced, after.missing) == (1, [])


def test_a_namesake_from_another_input_replaces_nothing():
    before, _ = take([], {"one/paper": "A"})
    after, _ = take(before.files, {"two/paper": "B"})
    assert table(after) == [("paper", "A", "primary"), ("paper", "B", "primary")]


def test_a_file_that_is_still_in_place_has_not_moved(tmp_path):
    (tmp_path / "paper").touch()

    def record(path, doc_id):
        return FileRecord(path.name, doc_id, 1, size=1, stamp="0", origin=InputFile(str(path), "").origin)

    old = [record(tmp_path / "paper", "A"), record(tmp_path / "licence", "L")]
    new = [record(tmp_path / "b/paper", "B"), record(tmp_path / "b/licence", "L")]
    found = [InputFile(str(tmp_path / "b" / r.source), r.source, 1, "0") for r in new]
    inventory, present = Inventory(old, [], [str(tmp_path)], False), {r.origin for r in new}
    assert inventory.recall(found[0], present) is None  # Its name, size and time are the other paper's.
    inventory.add(new)
    assert [doc_id for _, doc_id, _ in table(inventory.changes(found, present))] == ["L", "A", "B"]


def test_metadata_follows_content_before_names():
    first, _ = take([], {"in/a": "A", "in/b": "B"})
    labelled = [dataclasses.replace(file, metadata=f'{{"of": "{file.doc_id}"}}') for file in first.files]
    second, _ = take(labelled, {"in/a-v1": "A", "in/a": "C", "in/b": "D"})
    assert {f.doc_id: f.metadata for f in second.files} == {"A": '{"of": "A"}', "C": "{}", "D": '{"of": "B"}'}


def test_records_with_no_place_are_all_kept():
    written = [FileRecord("x", "X", 1), FileRecord("y", "Y", 1), FileRecord("z", "Z", 0, "removed")]
    assert [file.doc_id for file in take(written, {"in/a": "A"})[0].files] == ["A", "X", "Y", "Z"]


def test_a_published_name_stays_primary_until_it_goes():
    first, _ = take([], {"in/m": "A"})
    second, _ = take(first.files, {"in/m": "A", "in/a": "A"})
    assert table(second) == [("a", "A", "copy"), ("m", "A", "primary")]
    assert table(take(second.files, {"in/a": "A"})[0]) == [("a", "A", "primary")]


def test_removed_content_stays_barred_after_its_file_changes():
    first, _ = take([], {"in/a": "A"})
    removed = elect_primaries([dataclasses.replace(first.files[0], status="removed")])
    second, _ = take(removed, {"in/a": "B"})
    third, _ = take(second.files, {"in/a": "B", "in/c": "A"})
    assert [row for row in table(third) if row[2] != "removed"] == [("a", "B", "primary")]


def test_any_history_leaves_one_primary_for_each_document_and_then_rests():
    chance = random.Random(0)
    for _ in range(200):
        published, files = [], {}
        for _ in range(5):
            earlier = files
            files = {
                f"in/{name}": chance.choice("ABCD") for name in chance.sample("abcde", chance.randint(1, 4))
            }
            changes, _ = take(published, files)
            published = changes.files
            primaries = [file.doc_id for file in published if file.status == "primary"]
            assert sorted(primaries) == sorted({file.doc_id for file in published})
            assert set(primaries) >= set(files.values()) | {v for k, v in earlier.items() if k not in files}
            again, read = take(published, files)
            assert (again.files, read) == (published, [])


def test_units_cover_each_page_once_and_spread_a_long_file():
    chance = random.Random(0)
    lengths = [1500, *(chance.randint(1, 9) for _ in range(50))]
    pieces = [Piece(None, FileRecord("", f"{n:02}", pages), 0, pages) for n, pages in enumerate(lengths)]
    units = list(iter(Units(pieces, workers=16, smallest=8, largest=512).take, None))
    pages = [(int(p.record.doc_id), n) for unit in units for p in unit for n in range(p.start, p.stop)]
    assert pages == [(doc, n) for doc, length in enumerate(lengths) for n in range(length)]
    assert sum(unit[0].record.doc_id == "00" for unit in units) > 16
    assert len(units[-2]) > 1


def test_a_unit_is_in_order_whatever_was_put_back():
    units = Units([Piece(None, FileRecord("", "a", 9), 0, 9)], workers=1, smallest=3, largest=3)
    first, second = units.take(), units.take()
    units.put_back([dataclasses.replace(first[0], start=2)])
    units.put_back([dataclasses.replace(second[0], start=5)])
    assert [piece.start for piece in units.take()] == [2, 5, 6]
