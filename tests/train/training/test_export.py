import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from maple_core.errors import MapleError, UsageError
from maple_train.cli import app
from maple_train.training.export import export
from maple_train.training.folder import open_run
from maple_train.training.plan import make_plan
from maple_train.training.run import dry_run, train
from tests.train import runs

ONE_STEP = [{"kind": "text", "steps": 1}]


@pytest.mark.parametrize(
    ("source", "step"), [("", 6), ("checkpoints/step-00000002", 2), ("snapshots/step-00000000", 0)]
)
def test_any_checkpoint_or_snapshot_becomes_a_complete_folder(
    trained_run, tiny_llama, tmp_path, source, step
):
    result = CliRunner().invoke(app, ["export", str(trained_run / source), str(tmp_path / "out"), "--json"])
    assert json.loads(result.stdout)["step"] == step
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        path.name for path in tiny_llama.iterdir()
    }
    expected = trained_run / "model" if step == 6 else tiny_llama
    torch.testing.assert_close(
        *(load_file(folder / "model.safetensors") for folder in (tmp_path / "out", expected)), rtol=0, atol=0
    )


def test_export_replaces_nothing_and_can_narrow_the_weights(trained_run, tmp_path):
    export(trained_run, tmp_path / "out", "bfloat16")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    with pytest.raises(UsageError, match="already exists"):
        export(trained_run, tmp_path / "out")
    with pytest.raises(UsageError, match="not a run"):
        export(tmp_path, tmp_path / "other")


def test_a_bf16_model_trains_in_fp32_and_keeps_its_generation_settings(make_config, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "llm")
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": [0, 5]}')
    llm = AutoModelForCausalLM.from_pretrained(
        train(make_config(model={"llm": folder}, stages=ONE_STEP, optimizer={"lr": 1e-5})).model
    )
    assert (llm.generation_config.temperature, llm.generation_config.eos_token_id) == (0.6, [0, 5])
    assert (llm.model.norm.weight != 1).all()  # In bf16, an update this small would round away.


def test_a_models_own_code_runs_only_when_the_config_says_so(make_config, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, witness = shutil.copytree(tiny_llama, tmp_path / "llm"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(witness)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    }
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(UsageError, match=r"model\.trust_remote_code"):
        train(make_config(model={"llm": folder}, stages=ONE_STEP))
    assert not witness.exists()
    model = train(make_config(model={"llm": folder, "trust_remote_code": True}, stages=ONE_STEP)).model
    assert witness.exists()
    assert (model / "own.py").exists()


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no model weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be loaded"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (drop_a_weight, r"lm_head\.weight"),
    ],
)
def test_a_broken_model_folder_is_a_clear_error(make_config, tiny_llama, tmp_path, damage, message):
    damage(shutil.copytree(tiny_llama, tmp_path / "llm"))
    with pytest.raises(MapleError, match=message):
        train(make_config(model={"llm": tmp_path / "llm"}))


def test_a_dry_run_writes_nothing_and_foretells_the_real_one(make_config, trained_run, tiny_llama, tmp_path):
    config = make_config()
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    text = CliRunner().invoke(app, ["run", str(tmp_path / "c.yaml"), "--dry-run"]).stdout
    plan = dry_run(config)
    assert not config.output.exists()
    assert [
        word for word in ("Parameters", "Tokens", "epochs", "Disk", "largest stage") if word not in text
    ] == []
    assert plan["parameters"]["llm"] == AutoModelForCausalLM.from_pretrained(tiny_llama).num_parameters()
    assert plan["tokens"] == pytest.approx(runs.lines(trained_run)[-1]["tokens"], rel=0.05)
    assert plan["disk_bytes"] == pytest.approx(
        sum(p.stat().st_size for p in trained_run.rglob("*.safetensors")), rel=0.05
    )
    assert plan["warnings"] == []


def test_a_later_stage_that_cannot_fit_is_warned_of_before_step_one(make_config, caplog):
    # The estimate is for full micro-batches of visual work, which only the second stage has.
    config = make_config(
        objective={"noise_draws": 10**7},
        validation={"fraction": 0},
        stages=[*ONE_STEP, {"kind": "joint", "steps": 1, "image_ratio": 1e-9}],
    )
    caplog.set_level("INFO", "maple_train")
    train(config)
    assert "stages.0" not in caplog.text
    assert caplog.text.index("stages.1 (joint) needs about") < caplog.text.index("step 1 ")


def test_a_runs_held_out_pages_are_of_documents_that_it_never_trained_on(make_config, trained_run):
    (pool,) = make_plan(make_config()).stages[0].inputs.training["image"].pools
    held = {page.doc_id for page in open_run(trained_run).held_out_pages(2)}
    assert held
    assert not held & {pool.read(int(page)).doc_id for page in pool.pages}
