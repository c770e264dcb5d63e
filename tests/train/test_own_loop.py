import re
from pathlib import Path

import torch


def test_the_manuals_own_training_loop_runs_and_learns(page_dataset, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "inspecting.md").read_text()
    (code,) = re.findall(r"(?s)```python\n(.*?)```", manual.partition("## Write your own training loop")[2])
    (tmp_path / "maple-dataset").symlink_to(page_dataset)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {}
    exec(code, names)
    assert len(names["losses"]) == 24
    assert sum(names["losses"][-8:]) < 0.9 * sum(names["losses"][:8])
