import json
import subprocess

import fsspec
import pymupdf
import pytest
import torch
from typer.testing import CliRunner

from maple_core.errors import MapleError
from maple_data.cli import app
from maple_data.fit.run import fit_vae
from maple_data.fit.score import cell_psnr, inked_cells
from maple_data.pages.render import render_page
from maple_data.vae import load_vae
from maple_data.vae.page import save_network
from maple_data.vae.page_network import PageNetwork, Shape
from tests.pdfs import hangs, write_pdf
from tests.programs import command_line, descendants, is_running, wait_for

SMALL = Shape(grey_widths=(32,), colour_widths=(32,), decoder_width=96, decoder_hidden=32, decoder_blocks=1)


def pdf_bytes(text, **saving):
    with pymupdf.open() as pdf:
        pdf.new_page().insert_text((72, 72), [text] * 20)
        return pdf.tobytes(**saving)


@pytest.fixture
def pdfs(tmp_path):
    folder = tmp_path / "pdfs"
    folder.mkdir()
    (folder / "one.pdf").write_bytes(pdf_bytes("Every bounded sequence has a convergent subsequence."))
    return folder


@pytest.fixture
def untrained(tmp_path):
    torch.manual_seed(0)
    save_network(PageNetwork(SMALL), tmp_path / "untrained")
    return tmp_path / "untrained"


def invoke(*arguments):
    return CliRunner().invoke(app, ["fit-vae", "--workers", "1", *map(str, arguments)])


def test_fitting_raises_the_held_out_score_and_lists_unreadable_files(pdfs, untrained, tmp_path):
    locked = {"encryption": pymupdf.PDF_ENCRYPT_AES_256, "owner_pw": "owner"}
    (pdfs / "known.pdf").write_bytes(
        pdf_bytes("A compact set is closed and bounded.", user_pw="key", **locked)
    )
    (pdfs / "locked.pdf").write_bytes(pdf_bytes("secret", user_pw="other", **locked))
    (pdfs / "[red]page.pdf").write_text("<html>")
    out = tmp_path / "my vae"
    options = ["--steps", 80, "--learning-rate", 0.003, "--password", "key", "--json"]
    result = invoke("--pdfs", pdfs, "--out", out, "--vae", untrained, *options)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert (report["steps"], report["files"], report["held_out"]) == (80, 4, "documents")
    assert report["improved"] and report["after"] > report["before"] + 1
    assert [file["source"] for file in report["failed_files"]] == ["[red]page.pdf", "locked.pdf"]

    scores = []
    for name in ("one.pdf", "known.pdf"):
        with pymupdf.open(pdfs / name) as pdf:
            pdf.authenticate("key")
            scores.append(cell_psnr(load_vae(out), inked_cells(render_page(pdf[0]))))
    assert report["after"] in scores


def test_a_fit_that_does_harm_saves_the_starting_weights(pdfs, tmp_path):
    (pdfs / "blank.pdf").write_bytes(pdf_bytes(" "))  # Leaves nothing to hold out.
    result = invoke("--pdfs", pdfs, "--out", tmp_path / "out", "--steps", 2, "--learning-rate", 0.02)
    assert "also trained on" in result.stdout and "starting weights were saved" in result.stdout
    saved, built_in = (load_vae(name).network.state_dict() for name in (tmp_path / "out", "page"))
    assert all(torch.equal(saved[name], built_in[name]) for name in built_in)


def test_a_vae_is_trained_from_scratch_on_pdfs_behind_a_url(pdfs, tmp_path):
    fsspec.filesystem("memory").pipe("/fit/one.pdf", (pdfs / "one.pdf").read_bytes())
    report = fit_vae("memory://fit", tmp_path / "out", start=None, steps=8, workers=1)
    assert report.before < 15 and report.improved


def test_with_no_readable_pdf_each_reason_is_given(tmp_path):
    (tmp_path / "empty.pdf").touch()
    with pytest.raises(MapleError, match=r"No PDF could be read.*\n  empty.pdf: The file has no bytes"):
        fit_vae(tmp_path, tmp_path / "out", workers=1)


def test_no_renderer_outlives_a_killed_fit(tmp_path):
    write_pdf(tmp_path / "hangs.pdf", hangs)
    line = command_line("fit-vae", "--pdfs", tmp_path, "--out", tmp_path / "out", "--workers", "1")
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as fit:
        try:
            (renderer,) = wait_for(lambda: descendants(fit.pid, "fit.material"))
            wait_for(lambda: renderer.cpu_times().user > 2)
            family = descendants(fit.pid)
        finally:
            fit.kill()
    wait_for(lambda: not any(map(is_running, family)), 30)


def test_a_model_is_not_written_over(pdfs, untrained):
    weights = (untrained / "model.safetensors").read_bytes()
    result = invoke("--pdfs", pdfs, "--out", untrained, "--json")
    assert result.exit_code == 2 and "--overwrite" in json.loads(result.stdout)["error"]
    assert (untrained / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--minutes", "0"], "--minutes must be a positive number"),
        (["--learning-rate", "nan"], "--learning-rate must be a positive number"),
        (["--from-scratch", "--vae", "page"], "Pass one of them"),
        (["--out", "/dev/null/vae"], "Cannot write"),
    ],
)
def test_bad_options_are_refused_before_any_work(pdfs, tmp_path, options, message):
    result = invoke("--pdfs", pdfs, "--out", tmp_path / "out", "--json", *options)
    assert result.exit_code == 2 and message in json.loads(result.stdout)["error"]
    assert not (tmp_path / "out").exists()
