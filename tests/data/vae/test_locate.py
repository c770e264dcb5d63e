import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from maple_data.vae import VaeError, load_vae, locate_vae
from tests.diffusers_models import save_tiny_vae
from tests.stand_in_hub import stand_in_hub

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def folder(tmp_path):
    return Path(save_tiny_vae("tiny", tmp_path / "vae"))


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path / "home") as hub:
        yield hub


def publish(hub, folder, under="", **options):
    files = {under + file.name: file.read_bytes() for file in folder.iterdir()}
    return hub.add("org/vae", files, kind="models", **options)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_locating_and_hashing_import_no_torch():
    code = (
        "import sys; from maple_data.vae import locate_vae; found = locate_vae('page');"
        "print(found.kind, len(found.sha256), {'torch', 'ray', 'pymupdf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "PageVae 64 set()"


def test_hash_follows_weights_and_config_but_not_where_they_were_saved(folder, tmp_path):
    original = locate_vae(folder).sha256
    assert locate_vae(save_tiny_vae("tiny", tmp_path / "other", seed=1)).sha256 != original

    edit_config(folder, _name_or_path="/home/someone/models")
    assert locate_vae(folder).sha256 == original
    assert b"someone" not in locate_vae(folder).portable_config()
    (folder / "config.json").write_bytes(locate_vae(folder).portable_config())
    assert locate_vae(folder).sha256 == original

    edit_config(folder, scaling_factor=2.0)
    assert locate_vae(folder).sha256 != original


def test_a_pipeline_folder_gives_its_vae(folder):
    assert locate_vae(folder.parent).folder == folder


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / WEIGHTS).unlink(), "has no weights"),
        (lambda folder: (folder / "config.json").unlink(), "holds no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot be read as JSON"),
        (lambda folder: (folder / "config.json").write_text("[]"), "not a JSON object"),
        (lambda folder: (folder / "config.json").write_text("{}"), "names no _class_name"),
        (lambda folder: edit_config(folder, _class_name="UNet2DModel"), "is a UNet2DModel"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "cut short"),
        (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs"), "LFS pointer"),
        (shutil.rmtree, "neither a folder nor a hub id"),
    ],
)
def test_a_spoilt_folder_is_refused(folder, spoil, message):
    spoil(folder)
    with pytest.raises(VaeError, match=message):
        locate_vae(str(folder))


def test_a_single_file_is_refused_with_the_way_out(folder):
    with pytest.raises(VaeError, match="from_single_file"):
        locate_vae(str(folder / WEIGHTS))


@pytest.mark.parametrize("name", ["", "sdxl", "./missing/vae", "a b/c"])
def test_a_name_that_cannot_be_a_hub_id_is_refused_without_asking_the_hub(hub, name):
    with pytest.raises(VaeError, match="neither a folder nor a hub id"):
        locate_vae(name)


def test_a_hub_vae_is_pinned_to_its_commit(hub, folder, tmp_path):
    commit = publish(hub, folder)
    found = locate_vae("org/vae")
    assert (found.hub, found.sha256) == (f"org/vae@{commit}", locate_vae(folder).sha256)

    publish(hub, Path(save_tiny_vae("tiny", tmp_path / "newer", seed=1)))
    assert locate_vae("org/vae").sha256 != found.sha256
    assert locate_vae(found.hub).sha256 == found.sha256
    assert load_vae(found.hub).channels == 16


@pytest.mark.parametrize("name", ["org/vae/vae@v2", "org/vae@v2/vae", "hf://org/vae@v2/vae", "org/vae@v2"])
def test_subfolder_and_revision(hub, folder, name):
    hub.add("org/vae", {}, kind="models")
    commit = publish(hub, folder, under="vae/", branch="v2")
    assert locate_vae(name).hub == f"org/vae/vae@{commit}"


def test_a_downloaded_vae_needs_no_hub(hub, folder, monkeypatch):
    (folder / WEIGHTS).rename(folder / "diffusion_pytorch_model.fp16.safetensors")
    publish(hub, folder, under="vae/")
    found = locate_vae("org/vae")
    hub.served.clear()
    assert locate_vae(found.hub) == found
    assert hub.served == []

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate_vae("org/vae") == found
    with pytest.raises(VaeError, match="could not be downloaded"):
        locate_vae("org/other")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/typo", "no such model on the hub"),
        ("org/vae@v9", "no revision 'v9'"),
        ("org/vae/decoder", "org/vae/decoder holds no config.json"),
    ],
)
def test_a_wrong_hub_name_says_which_part_is_wrong(hub, folder, name, message):
    publish(hub, folder)
    with pytest.raises(VaeError, match=message):
        locate_vae(name)


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_an_unusable_device_is_refused(folder, device):
    with pytest.raises(VaeError, match=f"device '{device}' cannot be used"):
        load_vae(folder, device)
