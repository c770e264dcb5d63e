import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import maple_train
from maple_data.cli import app as data_app
from maple_train.cli import app as train_app

ROOT = Path(__file__).parents[1]
APPS = {"maple-data": data_app, "maple-train": train_app}
COMMANDS = [(program, name) for program, app in APPS.items() for name in typer.main.get_command(app).commands]


@pytest.mark.parametrize(("program", "name"), COMMANDS)
def test_every_command_has_help_that_describes_each_of_its_options(program, name):
    result = CliRunner().invoke(
        APPS[program], [name, "--help"], catch_exceptions=False, env={"COLUMNS": "400"}
    )
    command = typer.main.get_command(APPS[program]).commands[name]
    assert result.exit_code == 0
    assert command.help.splitlines()[0] in result.output
    shown = [parameter for parameter in command.params if not parameter.hidden]
    assert [parameter.name for parameter in shown if not parameter.help] == []
    # The help formatter takes square brackets for markup, and drops them with their text.
    words = " ".join(result.output.split())
    assert [parameter.name for parameter in shown if " ".join(parameter.help.split()) not in words] == []


@pytest.mark.parametrize("program", APPS)
def test_both_programs_print_the_version_and_list_their_commands(program):
    version = CliRunner().invoke(APPS[program], ["--version"])
    assert (version.exit_code, version.stdout) == (0, f"{program} {maple_train.__version__}\n")
    listing = CliRunner().invoke(APPS[program], ["--help"]).output
    assert all(name in listing for owner, name in COMMANDS if owner == program)


def test_help_imports_no_heavy_library():
    code = "import sys, maple_data.cli, maple_train.cli; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


@pytest.mark.parametrize("script", ["demo", "page_vae", "planted_facts", "study"])
def test_every_pipeline_has_help(script):
    line = [sys.executable, ROOT / "pipelines" / f"{script}.py", "--help"]
    assert "usage:" in subprocess.run(line, capture_output=True, text=True, check=True).stdout.lower()
