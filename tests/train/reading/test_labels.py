import dataclasses
import re

import numpy as np
import pytest
import transformers

from maple_train.reading.labels import Labeller, movable_starts
from tests.train import tiny


def boxed(text):
    """Each word in a box of 10 pixels a character."""
    spans = np.array([word.span() for word in re.finditer(r"\S+", text)], int).reshape(-1, 2)
    boxes = np.array([(10 * start, 0, 10 * stop, 12) for start, stop in spans]).reshape(-1, 4)
    return dataclasses.replace(tiny.make_page(0), text=text, word_spans=spans, word_boxes=boxes)


@pytest.mark.parametrize("make", [tiny.make_tokenizer, transformers.ByT5Tokenizer], ids=["fast", "python"])
@pytest.mark.parametrize("text", ["the prime\nzebra 2024", "x² ≤ 数学 <|endoftext|>", ""])
def test_with_any_tokenizer_the_tokens_spell_the_text_from_left_to_right_in_their_boxes(make, text):
    tokenizer, page = make(), boxed(text)
    tokens = Labeller(tokenizer).tokens(page)
    assert tokenizer.decode(tokens.ids).split() == text.split()
    assert not set(tokens.ids) & set(tokenizer.all_special_ids)
    assert (np.diff(tokens.x.mean(axis=1)) > 0).all()
    assert (tokens.x[:, 0] >= page.word_boxes[tokens.word, 0] - 4).all()
    assert (tokens.x[:, 1] <= page.word_boxes[tokens.word, 2]).all()


def test_a_right_to_left_word_starts_at_the_right_of_its_box():
    characters = Labeller(tiny.make_tokenizer()).characters(boxed("ab שלום"))
    np.testing.assert_allclose(characters.x[:, 0], [0, 10, 60, 50, 40, 30])


def test_a_start_inside_a_word_may_move_but_every_unit_keeps_a_frame():
    unit = np.array([-1, 0, 0, 0, 0, 0, 0, 1, 2, 2, 2, -1, 3, 3, -1])
    assert movable_starts(unit).tolist() == [[5, 6, 7, -1, -1], [-1, -1, 8, 9, -1]]
