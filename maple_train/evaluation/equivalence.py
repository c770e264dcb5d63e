"""Decide whether two answers are the same: by spelling, as exact numbers, then by math-verify.

Nothing here has a time limit. Call it through `grader.Grader`, which has one.
"""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

# math-verify's own unit removal would read 2t, 5m and 3c as 2, 5 and 3.
_LATEX = LatexExtractionConfig(
    normalization_config=LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all"
    )
)
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it)|operatorname)\s*"
_SYMBOLS = str.maketrans(
    {
        "−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ",
        "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "∪": r"\cup ", "²": "^2",
        "³": "^3", "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "，": ",",
        "°": "", "€": "", "£": "", "¥": "", "₹": "", "~": " ", "\u00a0": " ", "\u202f": " ",
    }
)  # fmt: skip
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,|\\ )(?=\d{3}(?!\d))", ""),
        (r"(?<!\\)\\[][()!]|\\?\$|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|\s+", " "),
        (rf"(?<=\d)\^\{{?(?:{_TEXT}\{{)?(?:st|nd|rd|th)\}}*$", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (r"(?<=\\\\)\[[\d.]+(?:pt|ex|em|mm)\]", ""),
        (r"^\s*<([^<>,]+)>\s*$", r"\1"),
        (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
        (rf"^\(?(\d\w*?)\)?_\{{?(?:{_TEXT}\{{)?(\d+)\}}*$", r"\1_\2"),
        (r"(?i)(:\d\d.{0,9}?[ap])\. ?m\.?", r"\1m"),
        (r"\^\s*\{?\s*\\circ\s*\}?(?: ?[CF]\b)?|\\degree", ""),
        (rf"{_TEXT}\{{\s*(?:and|or)\s*\}}|(?<= )(?:and|or)(?= )", ","),
        (r",\s*,", ","),
        (rf"\\?%|{_TEXT}\{{ ?percent ?\}}|\bpercent\b", r"\\%"),
        (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
        (r"\*\*", ""),
        (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"(?:√|(?<![\\a-z])sqrt)\s*[({]([^(){}]*)[)}]", r"\\sqrt{\1}"),
        (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|cot|sec|csc|log|ln)(?![a-zA-Z])", r"\\\1"),
        (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        (r"^\s*(?:[A-Za-z]?\s*(?:\\approx|≈)|=|\\Rightarrow|\\implies)|[\s.,;]+$", ""),
        (r"(?<=\S)\s*(?:\\approx|≈)\s*-?[\d.]+$", ""),
    ]
]
_UNIT = re.compile(
    rf"(?<=[\d}})!i%])(?:\s*/?\s*(?:{_TEXT}\{{\s*(?![ie]\s*\}})[^{{}}\d]*(?:\^\d)?\s*\}}"
    r"|(?<=[ /])[A-Za-z]{2,}\.?|(?<=\d)(?:[ckm]m|kg|ft|mph|st|nd|rd|th)\b"
    r"|(?<=\d )[mgL]\b|(?<=/)[sh]\b|[\u4e00-\u9fff]+)(?:\^\{?\d\}?)?)++$"
)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:[, ]\d{3})+(?:\.\d+)?")
_DECIMAL = r"[-+]?(?:\d{1,300}(?:\.\d{0,300})?|\.\d{1,300})(?:e[-+]?\d{1,3})?"
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_NUMERALS = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
    "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty",
)  # fmt: skip


def equivalent(answer: list[str], gold: list[str]) -> bool:
    """Whether the parts of an answer, in any order, are those of the gold."""
    if not answer or not gold:
        return False
    # "0.5 or 1/2" is one answer twice; "3 or 4" is a hedge.
    if len(gold) == 1 and all(_same(part, gold[0]) for part in answer):
        return True
    if len(answer) == len(gold) == 1:
        return False
    return _same(*(", ".join(_without_unit(_tidy(p)) for p in parts) for parts in (answer, gold)))


def _same(answer: str, gold: str) -> bool:
    answer, gold = _tidy(answer), _tidy(gold)
    if not _spelling(answer) or not _spelling(gold):
        return False
    if re.fullmatch("[A-J]", _spelling(gold)) and re.match(r"\W*[A-J](?:[).:]|$)", _unwrapped(answer)):
        return re.sub(r"\W", "", _unwrapped(answer))[0] == _spelling(gold)  # "(C) 12" picks option C
    answer = re.sub(rf"^(?:{_TEXT}\{{ ?\([A-E]\) ?\}}|\([A-E]\) ) *(?=\S)", "", answer)  # "(B) 12" is 12
    outside_brackets = re.sub(r"\([^()]*\)|\{[^{}]*\}", "", answer)
    if "=" in outside_brackets and "=" not in gold and not re.search(r"[<>]=|=.*[,;].*=", outside_brackets):
        answer = _tidy(answer.rpartition("=")[2])  # the working on the left need not even parse
    if _spelling(answer) == _spelling(gold):
        return True
    bases = [re.fullmatch(r"(\w+?)_\{?(\d+)\}?", side.replace(" ", "")) for side in (answer, gold)]
    if bases[1] and bases[1][1][0].isdigit():  # the question names the base, so it may be left out
        return bases[0].groups() == bases[1].groups() if bases[0] else answer == bases[1][1]
    ours, theirs = _readings(answer), _readings(gold)
    if ours and theirs:
        if "%" in answer and "%" in gold:
            ours, theirs = ours[:1], theirs[:1]
        return any(_close(a, b) for a in ours for b in theirs)
    if re.fullmatch(r"[A-Za-z]{3,}", _spelling(gold)) and len(answer.split()) == 2:
        return re.sub(r"^(?:an?|the) ", "", _unwrapped(answer).lower()) == _spelling(gold)
    return verify(
        _parsed(_without_unit(gold)),
        _parsed(_without_unit(answer)),
        allow_set_relation_comp=True,
        timeout_seconds=None,
    )


def _tidy(answer: str) -> str:
    answer = answer.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    return answer.strip()


def _unwrapped(answer: str) -> str:
    return re.sub(rf"{_TEXT}\{{([^{{}}]*)\}}", r"\1", answer).strip()


def _spelling(answer: str) -> str:
    """The answer without what never changes its meaning. Case matters in formulas only."""
    answer = _unwrapped(answer)
    if re.fullmatch(r"\(?[A-J]\)?", answer):
        return answer.strip("()")
    if re.fullmatch(r"[A-Za-z ]{2,}\.?|\d+:\d\d *[AaPp][Mm]", answer):
        answer = answer.lower().replace(".", "")
    return re.sub(r"(?<!\d) | (?!\d)", "", answer)


def _without_unit(answer: str) -> str:
    answer = _UNIT.sub("", answer).strip()
    if _GROUPED.fullmatch(answer):
        return re.sub("[, ]", "", answer)
    # The parser reads the interval (12,102) as twelve thousand.
    return re.sub(r"([(\[]-?\d+),(\d{3}[)\]])", r"\1, \2", answer)


def _readings(answer: str) -> list[Fraction]:
    """The values of a plain number: 25% is 25 or 0.25, as the question may ask for either."""
    whole = re.fullmatch(rf"{_TEXT}\{{([^{{}}]*)\}}", answer)
    answer = whole[1].strip() if whole else answer
    first, second, *_ = *re.split("[ -]", answer.lower()), ""
    if first in _NUMERALS:
        value = Fraction(_NUMERALS.index(first))
        if first == "twenty" and second in _NUMERALS[1:10]:
            return [value + _NUMERALS.index(second)]
        if re.fullmatch(r"half|halves|(?:third|quarter|\w{3,}th)s?|and|point", second):
            return []
        return [value * {"hundred": 100, **_SCALES}.get(second, 1)]
    scales = [scale for word, scale in _SCALES.items() if word in answer]
    number = _without_unit(answer)
    percent = number.endswith(r"\%")
    number = re.sub(r"^([-+]) ", r"\1", _without_unit(number.removesuffix(r"\%")))
    ratio = re.fullmatch(rf"({_DECIMAL}) ?/ ?({_DECIMAL})", number) or re.fullmatch(
        rf"\\frac\{{({_DECIMAL})\}}\{{({_DECIMAL})\}}", re.sub(r"frac ?(\d)(\d)$", r"frac{\1}{\2}", number)
    )
    if repeating := re.fullmatch(r"(\d{0,99})\.(\d{0,99})\\overline\{(\d{1,99})\}", number):
        units, fixed, period = repeating.groups()
        value = (int(units + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    elif ratio and Fraction(ratio[2]):
        value = Fraction(ratio[1]) / Fraction(ratio[2])
    elif re.fullmatch(_DECIMAL, number):
        value = Fraction(number)
    else:
        return []
    return [value, *([value / 100] if percent else []), *(value * scale for scale in scales)]


def _close(a: Fraction, b: Fraction) -> bool:
    """Equal to six decimals, as in math-verify, and to five figures, so that 1e-7 is not 0."""
    return abs(a - b) <= min(Fraction(1, 10**6), abs(b) / 10**5)


@lru_cache(maxsize=256)
def _parsed(answer: str) -> list[Any]:
    return parse(f"$${answer}$$", [_LATEX], extraction_mode="first_match", parsing_timeout=None)
