import pytest


def test_joined_documents_are_all_set(set_text):
    document = "\\documentclass{article}\n\\hypersetup{hidden}\n\\begin{document}%s\\end{document}\n"
    result = set_text(document % "First." + document % "Second. % private\n", "latex")
    assert (result.text, result.page) == ("First.\n\nSecond.", "First.Second.")
    assert result.outcome.kept_characters == result.outcome.characters


def test_what_pandoc_would_move_or_drop_is_written_out(set_text):
    result = set_text(
        r"""\documentclass{article}\title{Groups}\newtheorem{satz}{Satz}[section]
        \begin{document}\begin{abstract}In short.\end{abstract}
        \begin{satz}[Lagrange]\label{s} Orders divide.\end{satz}
        \begin{proof}By \ref{s}, \ref{far} and \cite[p. 3]{Serre}.\end{proof}
        \begin{compactitem}\item[(key)] listed\end{compactitem}\end{document}""",
        "latex",
    )
    assert result.both("Groups", "In short.", "Satz 1 (Lagrange).", "By 1, [far] and [Serre, p. 3].", "(key)")
    assert not result.outcome.losses


def test_undefined_macros_keep_their_words_and_are_counted(set_text):
    result = set_text(
        r"\mysection{Maps} A \term{good \term{map}} in \ZF. "
        r"\begin{aside}Take $\Hom{A}{B} \to \Z[x]$.\end{aside}",
        "latex",
    )
    assert result.page == "MapsAgoodmapinZF.TakeHom(A,B)→Z[x]."
    assert (
        result.text.startswith("# Maps\n\nA good map in ZF.") and r"\operatorname{Hom}(A, B)" in result.text
    )
    assert result.outcome.losses == {"undefined_macro": 5}


@pytest.mark.parametrize("syntax", ["latex", "markdown"])
def test_a_preamble_defines_macros(set_text, syntax):
    preamble = r"\usepackage{x}\newcommand{\pair}[2]{\langle #1,#2\rangle}\def\Z{\mathbb{Z}}"
    preamble += r"\DeclareMathOperator{\Tr}{tr}"
    result = set_text(r"Take $\Tr\pair{a}{\Z}$.", syntax, preamble)
    assert (result.page, result.outcome.losses) == ("Taketr⟨a,Z⟩.", {})
    assert r"\mathbb{Z}" in result.text


def test_definitions_reach_unknown_environments_and_may_change(set_text):
    source = r"\newcommand{\w}{one}\w. \renewcommand{\w}{two}\w. \begin{aside}\w.\end{aside}"
    assert set_text(source, "latex").page == "one.two.two."


def test_each_of_several_joined_documents_has_its_own_definitions(set_text):
    document = r"\documentclass{article}\newcommand{\w}{%s}\begin{document}\w.\end{document}"
    assert set_text(document % "one" + document % "two", "latex").page == "one.two."


def test_words_are_not_mistaken_for_layout_or_files(set_text):
    source = (
        r"\noindent{One} \small{two} \important{three} \vectorspace{four} \vspace{9cm}\index{no}$\setsize{A}$"
    )
    result = set_text(source, "latex")
    assert result.page == "Onetwothreefoursetsize(A)" and result.outcome.losses == {"undefined_macro": 3}


def test_a_syntax_error_costs_at_most_its_paragraph(set_text):
    result = set_text(
        "One.\n\n\\begin{itemize} stray { brace\n\nTwo.\n\n\\def\\a{\\a\\a}lost \\a\n\nThree.", "latex"
    )
    assert result.both("One.", "stray", "brace", "Two.", "Three.") and result.neither("lost")
    assert result.outcome.losses == {"passage": 1}
    assert result.outcome.kept_characters == result.outcome.characters - len("lost")


def test_diagrams_leave_both_sides_and_are_counted(set_text):
    result = set_text(
        r"See \[\xymatrix{Qq \ar[r] & B}\] and \begin{tikzpicture}\node{Qq};\end{tikzpicture} here.", "latex"
    )
    assert result.both("See", "here.") and result.neither("Qq")
    assert result.outcome.losses == {"diagram": 2}


def test_verbatim_text_is_left_alone(set_text):
    line = r"50% \end{document} \ref{x} \newcommand{\a}{b}"
    assert set_text(f"\\begin{{verbatim}}\n{line}\n\\end{{verbatim}}\nAfter.", "latex").both(line, "After.")


def test_cells_that_span_keep_their_columns(set_text):
    table = r"\begin{tabular}{lll}\multicolumn{2}{c}{wide} & c \\ \hline x & y & z\end{tabular}"
    assert set_text(table, "latex").text == "| wide |  | c |\n| --- | --- | --- |\n| x | y | z |"


def test_prose_inside_an_alignment_is_prose(set_text):
    result = set_text(r"\begin{align*}a&=b\\ \intertext{and so} c&=d\end{align*}", "latex")
    assert "$$\nand so\n$$" in result.text and result.page == "a=bandsoc=d"
