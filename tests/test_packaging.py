"""The project installed outside the checkout, with one extra's packages and no others."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from tests.pdfs import write_pdf
from tests.train import tiny

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a git repository of its own."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in ("maple_core", "maple_data", "maple_train"):
        shutil.copytree(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "test"]):
        subprocess.run([*git, *step], check=True)
    return folder


def needed(distribution, extra, seen):
    """Adds to `seen` the installed distributions that this one needs, at any depth."""
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            found = importlib.metadata.distribution(requirement.name)
            for wanted in {"", *requirement.extras}:
                if (found.name, wanted) not in seen:
                    seen.add((found.name, wanted))
                    needed(found, wanted, seen)
    return seen


def install(source, extra, folder):
    """A new environment. The extra's packages are linked from this one, since a test downloads nothing."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    subprocess.run([*PIP, "install", *OFFLINE, "--ignore-installed", "--prefix", folder, source], check=True)
    project = next(iter(importlib.metadata.distributions(name="maple-pretrain", path=[str(site)])))
    for name, _ in needed(project, extra, set()):
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))

    def run(program, *arguments):
        line = [folder / "bin/python", folder / "bin" / program, *arguments, "--json"]
        environment = os.environ | {"PYTHONPATH": "", "MAPLE_CACHE": str(folder / "cache")}
        done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    return run, site


def test_a_wheel_with_the_data_extra_builds_shows_and_typesets(repository, tmp_path):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository], check=True)
    run, _ = install(next(tmp_path.glob("*.whl")), "data", tmp_path / "env")
    (tmp_path / "a.md").write_text("Euler: $e^{i\\pi} = -1$.")
    assert run("maple-data", "typeset", tmp_path / "a.md", "--out", "set")["written"] == 1
    assert run("maple-data", "build", "--pdfs", "set", "--workers", "1")["written"] == 1
    assert "error" not in run("maple-data", "show", "maple-dataset", "--out", "a.html")


def test_a_git_install_with_the_train_extra_trains_without_ray_or_pymupdf(repository, tmp_path):
    run, site = install(f"git+{repository.as_uri()}", "train", tmp_path / "env")
    assert (site / "torch").exists()
    assert not any((site / name).exists() for name in ("ray", "pymupdf"))
    llm, dataset = tiny.save_llm("llama", tmp_path / "llm"), tiny.save_dataset(tmp_path / "dataset")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(tiny.settings(llm, dataset, tmp_path / "run")))
    assert run("maple-train", "run", tmp_path / "config.yaml")["finished"]
    assert run("maple-data", "info", dataset)["written"] == 30
    answers = tiny.save_rows(tmp_path / "answers.jsonl", [{"response": "1", "gold": "1"}])
    assert "pip install '.[eval]'" in run("maple-train", "grade", answers)["error"]
    pdf = write_pdf(tmp_path / "a.pdf", "text")
    assert "pip install '.[data]'" in run("maple-data", "build", "--pdfs", pdf)["error"]
