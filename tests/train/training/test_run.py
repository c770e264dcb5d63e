import json
import shutil

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from maple_core.errors import MapleError, UsageError
from maple_data.dataset import convert
from maple_train.cli import app
from maple_train.evaluation.models import find_models
from maple_train.training.folder import open_run
from maple_train.training.plan import make_plan
from maple_train.training.run import dry_run, train
from maple_train.training.stage import make_feed
from tests.diffusers_models import save_tiny_vae
from tests.train import runs, tiny


def stage(kind, steps, **settings):
    return {"kind": kind, "steps": steps, **settings}


def changed(before, after):
    return {name for name in after if not torch.equal(before[name], after[name])}


def test_each_step_has_a_line_with_its_loss_its_parts_and_its_costs(trained_run):
    lines = [line for line in open_run(trained_run).metrics() if "loss" in line]
    assert [(line["step"], line["stage"]) for line in lines] == list(
        enumerate(["warmup"] * 2 + ["joint"] * 4, 1)
    )
    assert {line["modality"] for line in lines[:2]} == {"image"}
    assert {line["modality"] for line in lines[2:]} == {"image", "text"}
    for line in lines:
        parts = line["loss_ce"] if line["modality"] == "text" else line["loss_diff"] + 0.2 * line["loss_pix"]
        assert line["loss"] == pytest.approx(parts)
        assert min(line[key] for key in ("visual_lr", "grad_norm", "tokens_per_s", "mfu", "memory_gb")) > 0
    assert lines[-1]["tokens"] == sum(line["step_tokens"] for line in lines)


def test_validation_is_fixed_shows_the_base_model_and_saves_a_sample(trained_run, make_config):
    first, _, last = runs.lines(trained_run, "validation")
    assert first["val_loss_ce"] == first["base_loss_ce"] == last["base_loss_ce"] > last["val_loss_ce"]
    assert last["val_loss_diff"] < first["val_loss_diff"]
    pictures = sorted((trained_run / "samples").iterdir())
    assert [path.name for path in pictures] == [f"step-0000000{step}-0.png" for step in (0, 2, 6)]
    assert Image.open(pictures[-1]).size == (3 * 507 + 32, 509)

    still = train(make_config(seed=5, stages=[stage("warmup", 2, lr=0)], validation={"every": 1}))
    assert [line["val_loss_diff"] for line in runs.lines(still.output, "validation")] == [
        first["val_loss_diff"]
    ] * 3


@pytest.mark.parametrize(
    ("family", "objective", "lora"),
    [
        ("llama", "next", None),
        ("qwen2", "masked", {"rank": 2}),
        ("gpt2", "masked", None),
        ("gpt2", "literal", {}),
    ],
)
def test_plain_transformers_loads_the_model_and_gives_the_trainers_loss(
    request, make_config, family, objective, lora
):
    model = {"llm": request.getfixturevalue(f"tiny_{family}"), "lora": lora}
    config = make_config(model=model, objective={"kind": objective}, optimizer={"lr": 0.02})
    result = train(config)
    llm, tokenizer = (kind.from_pretrained(result.model) for kind in (AutoModelForCausalLM, AutoTokenizer))
    (batch,) = (micro.batch for micro in make_feed(make_plan(config), 0).validation("text"))
    logits = torch.cat([llm(ids[None]).logits[0] for ids in batch.ids.split(batch.sequences.lengths)])

    last = runs.lines(result.output, "validation")[-1]
    assert torch.nn.functional.cross_entropy(logits, batch.labels).item() == pytest.approx(
        last["val_loss_ce"], abs=1e-5
    )
    assert abs(last["val_loss_ce"] - last["base_loss_ce"]) > 1e-2
    assert tokenizer.decode(tokenizer("the page")["input_ids"]) == "the page"
    assert (
        load_file(result.model / "model.safetensors").keys()
        == load_file(model["llm"] / "model.safetensors").keys()
    )


def test_warmup_trains_every_visual_weight_through_an_llm_that_it_leaves_alone(make_config, tiny_llama):
    result = train(make_config(stages=[stage("warmup", 3)], optimizer={"weight_decay": 0}))
    before, after = (runs.weights(snapshot.folder) for snapshot in open_run(result.output).snapshots())
    assert set(after) - changed(before, after) == {
        f"visual.{name}" for name in ("latent_mean", "latent_std", "embedding_size")
    }
    assert not changed(*(load_file(folder / "model.safetensors") for folder in (tiny_llama, result.model)))


def test_a_weight_that_a_step_does_not_use_is_neither_updated_nor_decayed(make_config):
    run = open_run(train(make_config(checkpoint={"snapshot_every": 1}, stages=[stage("joint", 6)])).output)
    states, modalities = [runs.weights(s.folder) for s in run.snapshots()[1:]], []
    for line, before, after in zip(runs.lines(run.folder)[1:], states, states[1:], strict=False):
        moved, text = changed(before, after), line["modality"] == "text"
        assert ("llm.lm_head.weight" in moved, "visual.w_in.weight" in moved) == (text, not text)
        assert "llm.model.layers.0.mlp.up_proj.weight" in moved
        modalities.append(text)
    assert set(modalities) == {False, True}


def test_the_text_baseline_needs_no_pages_and_has_no_visual_modules(make_config, tmp_path):
    rows = tiny.save_rows(tmp_path / "text.jsonl", [{"text": tiny.sentence(seed)} for seed in range(30)])
    result = train(make_config(data={"pages": [], "text": rows}, stages=[{"kind": "text", "epochs": 2}]))
    assert all(name.startswith("llm.") for name in runs.weights(result.output))
    assert 2 <= runs.lines(result.output)[-1]["text_epochs"] < 2.25


@pytest.mark.parametrize("target", ["lm_head", "wte", "mlp"])
def test_lora_refuses_a_target_that_it_could_not_merge(make_config, tiny_gpt2, target):
    with pytest.raises(UsageError, match=f"no layer is named {target}.*c_attn"):
        dry_run(make_config(model={"llm": tiny_gpt2, "lora": {"targets": [target]}}))


def test_a_model_with_a_stored_causal_mask_takes_steps_longer_than_its_positions(make_config, tmp_path):
    shape = {"hidden_size": 16, "num_layers": 1, "num_heads": 2, "attention_types": [[["global"], 1]]}
    llm = tiny.save_llm("gpt_neo", tmp_path / "neo", max_position_embeddings=64, **shape)
    assert train(make_config(model={"llm": llm}, batch={"tokens": 160}, stages=[stage("text", 1)])).finished


def test_a_dry_run_finds_cut_weights_and_warns_of_scarce_data(make_config, tiny_llama, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/loop").symlink_to(tmp_path / "notes")
    for n in range(2):
        (tmp_path / f"notes/{n}.txt").write_text(tiny.sentence(n, 8))
    plan = dry_run(make_config(data={"text": str(tmp_path / "notes")}, stages=[stage("text", 1)]))
    assert ["held out" in plan["warnings"][0], "repeats" in plan["warnings"][1]] == [True, True]

    weights = shutil.copytree(tiny_llama, tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(MapleError, match="cannot be loaded"):
        dry_run(make_config(model={"llm": weights.parent}))


def test_sft_after_an_earlier_run_learns_the_answers_and_exports_its_template(
    make_config, trained_run, tmp_path
):
    rows = [{"prompt": tiny.sentence(seed, 5), "answer": "the prime"} for seed in range(40)]
    config = make_config(
        model={"llm": None, "start_from": trained_run},
        data={"sft": tiny.save_rows(tmp_path / "chats.jsonl", rows)},
        stages=[stage("sft", 20, lr=0.02)],
    )
    result = train(config)
    assert find_models(str(result.model), "ends")[0].snapshot.chat
    first, last = runs.lines(result.output, "validation")
    assert first["base_loss_ce"] == pytest.approx(runs.lines(trained_run, "validation")[-1]["val_loss_ce"])
    # The prompts are random words, so this loss would be out of reach if they were scored.
    assert last["val_loss_sft"] < 0.2
    llm, tokenizer = (kind.from_pretrained(result.model) for kind in (AutoModelForCausalLM, AutoTokenizer))
    question = [{"role": "user", "content": "every page."}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(llm.generate(**prompt, max_new_tokens=9)[0]).endswith(
        "Assistant:\nthe prime<|endoftext|>"
    )


def test_start_from_takes_over_the_visual_modules_or_names_what_differs(make_config, trained_run):
    snapshot = trained_run / "snapshots" / "step-00000002"
    with pytest.raises(UsageError, match=r"(?s)model\.mar.*objective\.kind"):
        train(make_config(model={"start_from": snapshot, "mar": "tiny"}, objective={"kind": "next"}))
    result = train(make_config(model={"start_from": snapshot}, stages=[stage("joint", 1)], seed=1))
    assert (
        runs.lines(result.output, "validation")[0]["val_loss_diff"]
        == runs.lines(trained_run, "validation")[1]["val_loss_diff"]
    )


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"batch": {"micro_tokens": 1}}, 1e-5),
        ({"runtime": {"activation_checkpointing": True}}, 0),
        ({"model": {"attention": "eager"}}, 1e-5),
        ({"runtime": {"precision": "bf16"}}, 3e-2),
        ({"runtime": {"precision": "fp16"}}, 1e-2),
    ],
)
def test_settings_for_memory_and_speed_leave_losses_and_gradients_as_they_are(
    make_config, trained_run, settings, tolerance
):
    output = train(make_config(**settings)).output
    for line, reference in zip(runs.lines(output), runs.lines(trained_run), strict=True):
        assert [line["loss"], line["grad_norm"]] == pytest.approx(
            [reference["loss"], reference["grad_norm"]], rel=tolerance, abs=0
        )
    assert {tensor.dtype for tensor in runs.weights(output).values()} == {torch.float32}


def test_fp16_skips_a_step_that_overflows_and_lowers_its_loss_scale(make_config):
    config = make_config(runtime={"precision": "fp16"}, loss={"text": 40}, stages=[stage("text", 12)])
    lines = runs.lines(train(config).output)
    assert (lines[0]["skipped"], lines[0]["loss_scale"], lines[1]["loss_scale"]) == (True, 2**16, 2**15)
    assert "skipped" not in lines[-1]


def test_the_ablations_are_config_changes(make_config, tiny_llama):
    ablations = {"objective": {"use_llm": False, "mask_ratio": 0.3}, "loss": {"diff": 2, "pix": 0}}
    result = train(make_config(stages=[stage("joint", 3, image_ratio=1)], **ablations))
    assert all(line["loss"] == 2 * line["loss_diff"] for line in runs.lines(result.output))
    assert not changed(*(load_file(folder / "model.safetensors") for folder in (tiny_llama, result.model)))


def test_literal_warns_that_it_can_copy(make_config, caplog):
    make_plan(make_config(objective={"kind": "literal"}))
    assert "copying" in caplog.text


def test_parquet_gives_the_same_run_as_zarr(make_config, trained_run, page_dataset, tmp_path):
    convert(page_dataset, tmp_path / "parquet", "hf")
    runs.assert_identical(train(make_config(data={"pages": tmp_path / "parquet"})).output, trained_run)


def test_a_diffusers_vae_decodes_only_two_tiles_a_step_for_the_pixel_loss(make_config, tmp_path):
    save_tiny_vae("dc", tmp_path / "vae")
    pages = tiny.save_dataset(tmp_path / "pages", documents=1, pages=3, vae=tmp_path / "vae", images=True)
    config = make_config(data={"pages": pages}, stages=[stage("warmup", 1)], validation={"fraction": 0})
    plan = make_plan(config)
    (step,) = make_feed(plan, 0).steps(config.stages[0], range(1, 2), {})
    targets = step.micro_batches[0].batch.pixel_targets
    assert sum(len((page.pos_2d // 8).unique(dim=0)) for page in targets) == 2
    assert runs.lines(train(config).output)[0]["loss_pix"] > 0


def test_a_step_whose_loss_is_not_finite_changes_nothing_and_the_run_goes_on(
    make_config, tiny_llama, tmp_path
):
    # This embedding is finite, but is infinite in the fp16 that a frozen LLM is held in.
    llm = AutoModelForCausalLM.from_pretrained(tiny_llama)
    llm.get_input_embeddings().weight.data[tiny.make_tokenizer()("#")["input_ids"][0]] = 1e6
    llm.save_pretrained(shutil.copytree(tiny_llama, tmp_path / "llm"))
    rows = tiny.save_rows(tmp_path / "t.jsonl", [{"text": mark + " the" * 19} for mark in "#abc"])
    config = make_config(
        model={"llm": tmp_path / "llm", "lora": {"rank": 2}},
        runtime={"precision": "fp16"},
        data={"text": rows},
        batch={"tokens": 20},
        validation={"fraction": 0},
        checkpoint={"every": 1, "keep": 9},
        loss={"text": 0.01},
        stages=[stage("text", 5)],
    )
    output = train(config).output
    (bad,) = [line["step"] for line in runs.lines(output) if line["loss"] is None and line["skipped"]]
    saved = {int(path.name[5:]): path for path in output.glob("checkpoints/step-*")}
    assert set(saved) == {1, 2, 3, 4, 5} - {bad}
    moments = load_file(saved[5] / "optimizer-00000.safetensors")
    assert {float(value) for name, value in moments.items() if name.endswith("/step")} == {4}
    assert all(tensor.isfinite().all() for tensor in (*moments.values(), *runs.weights(output).values()))


def test_a_diverged_run_stops_and_keeps_only_finite_checkpoints(make_config):
    config = make_config(stages=[stage("text", 20, lr=1e30)], checkpoint={"every": 1, "keep": 9})
    with pytest.raises(MapleError, match="finite"):
        train(config)
    saved = list(config.output.glob("checkpoints/step-*/*.safetensors"))
    assert saved
    assert all(tensor.isfinite().all() for file in saved for tensor in load_file(file).values())
    assert "NaN" not in (config.output / "metrics.jsonl").read_text()
    assert not (config.output / "model").exists()


def test_tensorboard_and_wandb_get_the_metrics_when_asked(make_config, tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logging = {"tensorboard": True, "wandb": "tests"}
    output = train(
        make_config(logging=logging, stages=[stage("warmup", 2)], validation={"samples": 1})
    ).output
    board = EventAccumulator(str(output / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(
        [line["loss"] for line in runs.lines(output)]
    )
    assert board.Tags()["images"] == ["sample/0"]
    (log,) = output.glob("wandb/offline-run-*/*.wandb")
    assert b"validation/val_loss_diff" in log.read_bytes()


def test_the_command_prints_one_json_object_and_shows_figures_on_stderr(make_config, tmp_path):
    config = make_config(output=tmp_path / "run [red]")
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    result = CliRunner().invoke(app, ["run", str(tmp_path / "c.yaml"), "stages.1.steps=1", "--json"])
    assert json.loads(result.stdout) == {
        **dict.fromkeys(("step", "steps", "new_steps"), 3),
        "output": str(config.output),
        "model": str(config.output / "model"),
        "finished": True,
        "signal": 0,
    }
    shown = (
        "loss_diff",
        "loss_pix",
        "visual_lr",
        "grad_norm",
        "tokens/s",
        "MFU",
        "memory",
        "base model",
        "left",
    )
    assert [word for word in shown if word not in result.stderr] == []
