import shutil
import subprocess

import pymupdf
import pytest

from benchmarks.page_quality import ordered_agreement, read, round_trip
from maple_data.pages.render import render_page
from maple_data.vae import load_encoder, load_vae

TEXTS = {
    "eng": "A bounded sequence of real numbers has a convergent subsequence, "
    "whose limit need not be unique. ",
    "chi_sim": "有界的实数数列必有收敛的子列，而不同的子列可以有不同的极限。我们用反证法证明这个结论。",
}


@pytest.mark.parametrize(("language", "least"), [("eng", 0.95), ("chi_sim", 0.9)])
def test_tesseract_reads_a_decoded_page_as_it_reads_the_rendered_one(language, least):
    installed = shutil.which("tesseract") and subprocess.check_output(
        ["tesseract", "--list-langs"], text=True
    )
    if not installed or language not in installed.split():
        pytest.skip(f"needs Tesseract with the language {language}")
    page = pymupdf.open().new_page()
    font = "tiro" if language == "eng" else "china-s"
    assert (
        page.insert_textbox(
            (72, 72, 520, 300), TEXTS[language] * 6, fontsize=10.5, fontname=font, lineheight=1.5
        )
        >= 0
    )
    rendered = render_page(page)
    original = read(rendered.unpadded, language)
    assert len(original) > 80
    for encoder in (load_encoder("page"), None):
        decoded = round_trip(load_vae("page"), rendered, encoder)
        assert ordered_agreement(original, read(decoded, language)) >= least
