"""No document runs code, reads a file or fetches anything."""

import socket

import pytest

CODE = '#(111 * 9) #read("secret.tex") #import "@preview/x:1.0.0"'


@pytest.fixture
def secret(tmp_path):
    path = tmp_path / "secret.tex"
    path.write_text("Swordfish \\newcommand{\\leak}{Swordfish}")
    return path


@pytest.mark.parametrize(
    ("source", "syntax"),
    [
        (f"a {CODE}", "text"),
        (f"a {CODE}", "markdown"),
        (f"```{{=typst}}\n{CODE}\n```", "markdown"),
        (f"`{CODE}`{{=typst}}", "markdown"),
        (f'# ]" {CODE} {{#x}}', "markdown"),
        (f"\\verb|{CODE}|", "latex"),
        (r'$\text{" \#(111 * 9) "}$', "markdown"),
    ],
)
def test_typst_code_is_printed_not_run(set_text, source, syntax):
    result = set_text(source, syntax)
    assert "(111*9)" in result.page and result.neither("999")


@pytest.mark.parametrize(
    "command",
    [
        r"\input{%s}",
        r"\include{%s}",
        r"\subfile{%s}",
        r"\lstinputlisting{%s}",
        r"\inputminted{tex}{%s}",
        r"\verbatiminput{%s}",
        r"\usepackage{%s}\leak",
        r"\newcommand{\get}{\input}\get{%s}",
    ],
)
@pytest.mark.parametrize("syntax", ["latex", "markdown"])
def test_no_other_file_is_read(set_text, secret, command, syntax):
    result = set_text(f"Before.\n\n{command % secret}\n\nAfter.", syntax)
    assert result.both("Before.", "After.") and result.neither("Swordfish")
    if syntax == "latex":
        assert result.outcome.losses


def test_images_are_counted_and_never_fetched(set_text):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        markdown = set_text(f'![A cone]({url}) <img src="{url}">')
        latex = set_text(f"A cone \\includegraphics{{{url}}}", "latex")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (markdown.text, markdown.outcome.losses) == ("A cone", {"image": 2})
    assert (latex.text, latex.outcome.losses) == ("A cone", {"image": 1})
