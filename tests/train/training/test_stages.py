"""Stages with their own data, objective and loss, and the callbacks that follow them."""

import collections
import itertools
import shutil

import pytest
import torch

from maple_core.errors import UsageError
from maple_train import train
from maple_train.training.export import load_model
from maple_train.training.folder import open_run
from maple_train.training.plan import make_plan
from maple_train.training.run import dry_run
from maple_train.training.stage import make_feed
from tests.train import runs, tiny
from tests.train.objectives.test_plugins import DENOISE


@pytest.fixture(scope="module")
def other_pages(tmp_path_factory):
    return str(tiny.save_dataset(tmp_path_factory.mktemp("other") / "pages", documents=9, pages=2, seed=1))


def warmup(steps=2, **own):
    return {"kind": "warmup", "steps": steps, **own}


def test_each_stage_trains_its_own_objective_and_a_stopped_run_resumes_exactly(
    make_config, other_pages, tmp_path
):
    stages = [
        warmup(loss={"diff": 2, "pix": 0}),
        {"kind": "joint", "steps": 3, "objective": DENOISE, "data": {"pages": other_pages}},
        warmup(objective={"mask_ratio": 0.3}),
    ]
    run = open_run(train(make_config(tmp_path / "unbroken", stages=stages)).output)
    lines = [line for line in runs.lines(run.folder) if line["modality"] == "image"]
    assert lines[0]["loss"] == 2 * lines[0]["loss_diff"]
    assert ["loss_clean" in line for line in lines] == [line["stage"] == "joint" for line in lines]
    assert lines[-1]["loss_pix"] > 0

    states = [runs.weights(snapshot.folder) for snapshot in run.snapshots()]
    moved = [
        {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
        for before, after in itertools.pairwise(states)
    ]
    assert moved == [{"visual"}, {"visual_tests_train_objectives_plugins_Denoise"}, {"visual"}]
    kinds = [type(load_model(snapshot)[0].objective).__name__ for snapshot in run.snapshots()]
    assert kinds == ["Masked", "Masked", "Denoise", "Masked"]

    # The later stages are added, and each step is taken by a call of its own.
    train(make_config(stages=stages[:1]))
    calls = [train(make_config(stages=stages), [lambda event: event.stop()]) for _ in range(5)]
    assert [(call.new_steps, call.finished) for call in calls] == [(1, False)] * 4 + [(1, True)]
    runs.assert_identical(tmp_path / "run", run.folder)


def cells_read(plan):
    """How often each cell is loaded over all stages, by page."""
    read, cursors = collections.defaultdict(collections.Counter), {}
    for index, planned in enumerate(plan.stages):
        feed = make_feed(plan, index)
        lay_out = feed.objectives["image"].lay_out

        def record(segments, lay_out=lay_out):
            for segment in segments:
                read[segment.page.doc_id, segment.page.number].update(segment.cells.tolist())
            return lay_out(segments)

        feed.objectives["image"].lay_out = record
        for step in feed.steps(plan.config.stages[index], planned.steps, cursors):
            assert (
                sum(sum(micro.batch.sequences.lengths) for micro in step.micro_batches) == step.tokens <= 160
            )
            cursors = step.cursors
    return read


def test_a_stage_with_another_objective_carries_on_in_the_same_pages(make_config):
    read = cells_read(make_plan(make_config(stages=[warmup(), warmup(objective={"kind": "next"})])))
    assert len(read) > 10
    assert {count for page in read.values() for count in page.values()} == {1}


def test_pages_that_one_stage_holds_out_are_not_trained_on_by_a_later_one(
    make_config, page_dataset, other_pages
):
    both = {"pages": [other_pages, str(page_dataset)]}
    plan = make_plan(make_config(data={"pages": other_pages}, stages=[warmup(), warmup(data=both)]))

    def pages(stream):
        return {(pool.dataset.location, int(page)) for pool in stream["image"].pools for page in pool.pages}

    first, second = (stage.inputs for stage in plan.stages)
    assert set() < pages(first.held_out) <= pages(second.held_out)
    assert pages(first.training) < pages(second.training)


def test_a_stages_own_text_is_trained_on_validated_and_checked_on_resuming(make_config, tmp_path):
    rows = [{"text": f"{n} " + "prime " * 30} for n in range(20)]
    own = {
        "kind": "text",
        "steps": 6,
        "lr": 0.02,
        "data": {"text": tiny.save_rows(tmp_path / "a.jsonl", rows)},
    }
    stages = [{"kind": "text", "steps": 1}, own]
    assert set(dry_run(make_config(stages=stages))["data_tokens"]) == {"text", "stages.1.text"}
    _, general, primes = runs.lines(train(make_config(stages=stages)).output, "validation")
    assert primes["val_loss_ce"] < general["val_loss_ce"] - 1
    assert "base_loss_ce" not in primes

    own["data"] = {"text": shutil.move(tmp_path / "a.jsonl", tmp_path / "moved.jsonl")}
    assert train(make_config(stages=stages)).finished
    tiny.save_rows(tmp_path / "moved.jsonl", rows[1:])
    with pytest.raises(UsageError, match=r"stages\.1\.data\.text has changed"):
        train(make_config(stages=stages))
    del own["data"]
    with pytest.raises(UsageError, match=r"stages\.1 now reads other sources"):
        train(make_config(stages=stages))


def test_stages_that_share_an_objective_must_agree_on_its_shapes(make_config):
    with pytest.raises(UsageError, match=r"stages\.1: .*differ in shape"):
        dry_run(make_config(objective=DENOISE, stages=[warmup(), warmup(objective={"width": 4})]))


def test_callbacks_see_every_event_in_order_and_change_nothing(make_config, trained_run):
    events = []
    result = train(make_config(), callbacks=[events.append])
    assert [(event.kind[0], event.step) for event in events] == [
        *(("s", 0), ("v", 0), ("t", 1), ("t", 2), ("v", 2), ("c", 2)),
        *(("s", 2), ("t", 3), ("t", 4), ("t", 5), ("t", 6), ("v", 6), ("c", 6)),
    ]
    assert (events[-1].stage, events[-1].checkpoint) == (1, result.output / "checkpoints/step-00000006")
    assert [e.metrics["loss"] for e in events if e.kind == "train"] == [
        line["loss"] for line in runs.lines(trained_run)
    ]
    runs.assert_identical(result.output, trained_run)
