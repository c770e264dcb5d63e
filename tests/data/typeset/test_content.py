"""The page and the text hold the same, and what either cannot hold is counted."""

import random
import string

import pymupdf
import pytest

from maple_data.typeset import page
from maple_data.typeset.losses import kept_characters

MARKUP = r"""
$ $ $$ { } [ ] \[ \] \( \) ^ _ & \\ % # * ` ``` | > - 1. a b 12 群 \ \frac \sqrt \left( \right. \text \foo
\foo{x} \begin{align} \end{align} \begin{itemize} \item \end{itemize} \begin{lemma} \ref \def \over \rm
\newcommand \newtheorem \section \footnote \begin{tabular}{l} \end{tabular} \not \hat \big \underbrace
"""


def test_markdown_structure_reaches_both_sides(set_text):
    result = set_text(
        "---\ntitle: Primes\n---\n## Part\n\nSome *new* **bold** `code`.[^a]\n\n3. third\n4. fourth\n\n"
        "> quoted\n\n| n | p |\n|---|---|\n| 1 | 2 |\n\n[a link](https://example.org/x)\n\n[^a]: A note.\n"
    )
    assert result.text == (
        "# Primes\n\n## Part\n\nSome *new* **bold** `code`.[1]\n\n[1] A note.\n\n3. third\n\n4. fourth\n\n"
        "> quoted\n\n| n | p |\n| --- | --- |\n| 1 | 2 |\n\na link"
    )
    assert result.page == "PrimesPartSomenewboldcode.[1][1]Anote.3.third4.fourthquotednp12alink"


@pytest.mark.parametrize(
    "prose",
    [
        "She pays $2 for each egg and $18 in all.",
        "So 5*3+4*2 = 23, and (a+b)*(c+d)*e is not.",
        "She makes 9 * 2 = $<<9*2=18>>18 and then $<<1+1=2>>2 more.",
        r"Open C:\Users\me if a<b and c>d, or <vector> holds.",
        "Mail me@example.org about x^2^ and H~2~O -- or @smith.",
        "Fill in ____ and ____ here.",
    ],
)
def test_prose_that_looks_like_markup_stays_as_written(set_text, prose):
    result = set_text(prose)
    assert result.text == prose
    assert result.page == prose.replace(" ", "")


def test_a_price_does_not_swallow_the_formula_after_it(set_text):
    result = set_text("It costs $6. Hence\n$$x^2$$ and $ y_1 $ follow.")
    assert result.text == "It costs $6. Hence\n$$x^2$$\nand $y_1$ follow."
    assert result.page == "Itcosts$6.Hencex2andy1follow."


def test_indented_code_is_untouched_and_indented_mathematics_is_set(set_text):
    result = set_text("Run:\n\n    echo $a $b 2*3 $5\n\nThen\n\n    $x^2$ holds.")
    assert result.text == "Run:\n\n```\necho $a $b 2*3 $5\n```\n\nThen\n\n$x^2$ holds."


@pytest.mark.parametrize("syntax", ["markdown", "latex"])
def test_any_soup_of_markup_is_set_or_refused(set_text, syntax):
    tokens = MARKUP.split() + [" "] * 8 + ["\n", "\n\n"] * 2
    rng = random.Random(0)
    for _ in range(150):
        source = "".join(rng.choices(tokens, k=rng.randint(1, 14)))
        result = set_text(rng.choice([source, f"${source}$"]), syntax)
        assert bool(result.text) == bool(result.pdf) != bool(result.outcome.reason), source


def test_numbered_items_keep_their_numbers(set_text):
    assert set_text("3. a\n7. b\n8. c\n\nThen\n\n1. d\n1. e").page == "3.a7.b8.cThen1.d2.e"


def test_any_plain_text_is_literal(set_text):
    rng = random.Random(0)
    for _ in range(15):
        lines = ["".join(rng.choices(string.punctuation + "ab1", k=rng.randint(1, 150))) for _ in range(6)]
        result = set_text("\r\n".join(lines), "text")
        assert result.text == "\n".join(lines)
        assert result.page == "".join(lines)


def test_mathematics_is_laid_out(set_text):
    at = set_text(
        r"$$x^2 + y_k + \frac{a}{b} + \sum_{\substack{p \\ q}} \begin{pmatrix} 5 & 6 \\ 7 & 8 \end{pmatrix}$$"
    ).origins()
    assert at["2"][1] < at["x"][1] == at["y"][1] < at["k"][1]
    assert at["a"][1] < at["x"][1] < at["b"][1]
    assert at["x"][1] < at["p"][1] < at["q"][1]
    assert at["5"][1] == at["6"][1] < at["7"][1] and at["5"][0] == pytest.approx(at["7"][0], abs=1)


def test_alignment_points_line_up(set_text):
    at = set_text(r"\begin{align*} a &= b \\ c + d + e &= f \end{align*}").origins()
    assert at["b"][0] == pytest.approx(at["f"][0]) and at["c"][0] < at["a"][0]


@pytest.mark.parametrize(
    ("formula", "printed"),
    [
        (r"A \cap B \otimes C \oplus \partial", "A∩B⊗C⊕∂"),
        (r"10,\!000 + 1{,}500", "10,000+1,500"),
        (r"{a \over b} {\rm d}x", "abdx"),
        (r"x = 1 \tag{7} \label{secret}", "x=1(7)"),
        (r"\textcolor{red}{u} \text{if\/ \emph{so}}", "uifso"),
        (r"50% + \boxed{y}", "50%+y"),
        (r"a \\ b", "ab"),
        (r"\text{面积} = 4", "面积=4"),
    ],
)
def test_formulas_that_pandoc_alone_gets_wrong(set_text, formula, printed):
    result = set_text(f"$${formula}$$")
    assert (result.page, result.outcome.losses) == (printed, {})
    assert "secret" not in result.text


def test_a_broken_formula_leaves_both_sides_and_is_counted(set_text):
    result = set_text(r"Before $\left( zz^$ after $y$.")
    assert (result.text, result.page) == ("Before […] after $y$.", "Before[...]aftery.")
    assert result.outcome.losses == {"formula": 1}
    assert result.outcome.kept_characters == result.outcome.characters - 2


def test_scripts_of_the_world_are_set_with_real_glyphs(set_text):
    result = set_text("群的定义 ひらがな 한국어 Ελλάδα Привет Gödel")
    assert result.both("群的定义", "ひらがな", "한국어", "Ελλάδα", "Привет", "Gödel")
    assert not result.outcome.losses


def test_a_glyph_that_no_font_has_leaves_both_sides_and_is_counted(set_text):
    result = set_text("a\U0001f9ea b\ue000\x07\ud800 `c\U0001f9ea` $d\\text{\U0001f9ea}$")
    assert (result.text, result.page) == ("a b `c` […]", "abc[...]")
    assert result.outcome.losses == {"glyph": 5, "formula": 1}


def test_pages_are_read_back_for_missing_glyphs(tmp_path):
    with pytest.raises(page.PageError, match="no font has"):
        page.PageCompiler(tmp_path).pdf([{"t": "para", "c": ["\U0001f9ea"]}])


@pytest.mark.parametrize(
    "source",
    [
        "$$" + "a+" * 150 + "Z$$",
        "$" + "1" * 400 + "Z$",
        r"$$\begin{aligned}" + r"a&=b\\" * 120 + r"Z\end{aligned}$$",
        "w" * 900 + "Z",
        "```\n" + "w" * 900 + "Z\n```",
        "|" + "head|" * 25 + "\n|" + "-|" * 25 + "\n|" + "cell|" * 24 + "Z|",
    ],
    ids=["wide", "unbreakable", "tall", "word", "code", "table"],
)
def test_nothing_runs_off_the_paper(set_text, source):
    assert set_text(source).both("Z")


def test_a_document_that_cannot_fit_fails_on_both_sides(set_text):
    result = set_text("中 $a\\hspace{100em}b$ " * 2 + "> " * 60 + "\n\n" + "> " * 60 + "deep")
    assert result.outcome.reason and (result.text, result.pdf) == ("", b"")


def test_a_long_document_is_joined_from_parts_in_order(set_text, monkeypatch):
    monkeypatch.setattr(page, "_PART_BYTES", 100)
    source = "\n\n".join(f"line{n}" for n in range(12))
    result = set_text(source)
    assert result.page == source.replace("\n", "") and result.pdf == set_text(source).pdf
    assert result.outcome.pages == len(pymupdf.open(stream=result.pdf)) > 1


def test_the_share_kept_sees_a_silent_drop():
    assert kept_characters(r"\emph{four} six 群论 12", "four 群 2") == (6, 11)
