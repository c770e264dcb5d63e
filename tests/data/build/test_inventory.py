"""Files are written `folder/name`, and their content is one letter."""

import dataclasses
import random

from maple_core.files import InputFile
from maple_data.build.inventory import Inventory
from maple_data.build.plan import JobQueue, PageRange
from maple_data.dataset.format.tables import FileRecord, choose_primaries


def update(published, files, roots=()):
    """The changes, and the paths that had to be read."""
    found = [
        InputFile(f"/{path}", path.partition("/")[2], 1, content) for path, content in sorted(files.items())
    ]
    inventory = Inventory(found, published, [], roots, False)
    unknown = inventory.unknown
    inventory.add(FileRecord(f.source, f.stamp, 1, size=1, stamp=f.stamp, origin=f.origin) for f in unknown)
    return inventory.changes(), [file.path for file in unknown]


def table(changes):
    return sorted((file.source, file.doc_id, file.status) for file in changes.files)


def test_a_moved_folder_is_not_read_again_and_its_changed_file_is_replaced():
    before, _ = update([], {"old/a": "A", "old/b": "B"})
    after, read = update(before.files, {"new/a": "A", "new/b": "C"})
    assert read == ["/new/b"]
    assert table(after) == [("a", "A", "primary"), ("b", "C", "primary")]
    assert (after.replaced, after.missing) == (1, [])


def test_a_namesake_from_another_input_replaces_nothing():
    before, _ = update([], {"one/paper": "A"})
    after, _ = update(before.files, {"two/paper": "B"})
    assert table(after) == [("paper", "A", "primary"), ("paper", "B", "primary")]


def test_a_file_that_is_still_in_place_has_not_moved(tmp_path):
    (tmp_path / "paper").touch()

    def record(path, doc_id):
        return FileRecord(path.name, doc_id, 1, size=1, stamp="0", origin=InputFile(str(path), "").origin)

    old = [record(tmp_path / "paper", "A"), record(tmp_path / "licence", "L")]
    new = [record(tmp_path / "b/paper", "B"), record(tmp_path / "b/licence", "L")]
    found = [InputFile(str(tmp_path / "b" / r.source), r.source, 1, "0") for r in new]
    inventory = Inventory(found, old, [], [str(tmp_path)], False)
    assert found[0] in inventory.unknown  # Its name, size and time are the other paper's.
    inventory.add(new)
    assert [doc_id for _, doc_id, _ in table(inventory.changes())] == ["L", "A", "B"]


def test_metadata_follows_content_before_names():
    first, _ = update([], {"in/a": "A", "in/b": "B"})
    labelled = [dataclasses.replace(file, metadata=f'{{"of": "{file.doc_id}"}}') for file in first.files]
    second, _ = update(labelled, {"in/a-v1": "A", "in/a": "C", "in/b": "D"})
    assert {f.doc_id: f.metadata for f in second.files} == {"A": '{"of": "A"}', "C": "{}", "D": '{"of": "B"}'}


def test_records_with_no_place_are_all_kept():
    written = [FileRecord("x", "X", 1), FileRecord("y", "Y", 1), FileRecord("z", "Z", 0, "removed")]
    assert [file.doc_id for file in update(written, {"in/a": "A"})[0].files] == ["A", "X", "Y", "Z"]


def test_a_published_name_stays_primary_until_it_goes():
    first, _ = update([], {"in/m": "A"})
    second, _ = update(first.files, {"in/m": "A", "in/a": "A"})
    assert table(second) == [("a", "A", "copy"), ("m", "A", "primary")]
    assert table(update(second.files, {"in/a": "A"})[0]) == [("a", "A", "primary")]


def test_removed_content_stays_barred_after_its_file_changes():
    first, _ = update([], {"in/a": "A"})
    removed = choose_primaries([dataclasses.replace(first.files[0], status="removed")])
    second, _ = update(removed, {"in/a": "B"})
    third, _ = update(second.files, {"in/a": "B", "in/c": "A"})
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
            changes, _ = update(published, files)
            published = changes.files
            primaries = [file.doc_id for file in published if file.status == "primary"]
            assert sorted(primaries) == sorted({file.doc_id for file in published})
            assert set(primaries) >= set(files.values()) | {v for k, v in earlier.items() if k not in files}
            again, read = update(published, files)
            assert (again.files, read) == (published, [])


def test_jobs_cover_each_page_once_and_spread_a_long_file():
    chance = random.Random(0)
    lengths = [1500, *(chance.randint(1, 9) for _ in range(50))]
    ranges = [PageRange(None, FileRecord("", f"{n:02}", pages), 0, pages) for n, pages in enumerate(lengths)]
    jobs = list(iter(JobQueue(ranges, workers=16, min_pages=8, max_pages=512).next_job, None))
    pages = [(int(p.record.doc_id), n) for job in jobs for p in job for n in range(p.start, p.stop)]
    assert pages == [(doc, n) for doc, length in enumerate(lengths) for n in range(length)]
    assert sum(job[0].record.doc_id == "00" for job in jobs) > 16
    assert len(jobs[-2]) > 1


def test_a_job_is_in_order_whatever_was_put_back():
    jobs = JobQueue([PageRange(None, FileRecord("", "a", 9), 0, 9)], workers=1, min_pages=3, max_pages=3)
    first, second = jobs.next_job(), jobs.next_job()
    jobs.put_back([dataclasses.replace(first[0], start=2)])
    jobs.put_back([dataclasses.replace(second[0], start=5)])
    assert [part.start for part in jobs.next_job()] == [2, 5, 6]
