import json

from maple_data import open_dataset
from maple_data.build import BuildConfig, build
from maple_data.pages.contamination import normalise
from maple_data.typeset import typeset


def test_text_is_typeset_and_built_into_pages_with_the_same_content(tmp_path):
    long = "\n\n".join(f"Step {n}: then $x_{{{n}}} = {n} + \\sqrt{{y}}$ holds." for n in range(60))
    texts = [long, r"# 群论" "\n\n" r"设 $G$ 是群, 且 $\frac{a}{b} \in G$.", long, "A *short* one."]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    report = typeset(tmp_path / "rows.jsonl", tmp_path / "blank", workers=1)
    build(BuildConfig(pdfs=str(report.pdfs), out=str(tmp_path / "dataset"), workers=1))

    pages = list(open_dataset(tmp_path / "dataset"))
    rows = [json.loads(line) for line in report.text.read_text(encoding="utf-8").splitlines()]
    assert len(pages) == report.pages > len(rows) == 3
    for row in rows:
        own = [page for page in pages if page.source == row["pdf"]]
        assert len(own) == row["pages"] and all(len(page.latents) for page in own)
        assert normalise("".join(page.text for page in own)) == normalise(row["text"])
