"""Why a page that rendered well is left out."""

from maple_data.pages.contamination import Questions
from maple_data.pages.outcome import PageContent, storable


def drop_reason(
    page: PageContent, min_tokens: int, max_tokens: int | None, questions: Questions | None
) -> tuple[str, str | None] | None:
    """The reason and detail for the ledger, or None to keep the page."""
    tokens = int(page.mask.sum())
    if tokens == 0:
        return "blank", None
    if tokens < min_tokens:
        return "too_few_tokens", None
    if max_tokens is not None and tokens > max_tokens:
        return "too_many_tokens", None
    if questions is not None and (question := questions.match(page.text)):
        return "contaminated", storable(question)
    return None
