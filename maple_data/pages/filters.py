"""Why a page that rendered well is left out."""

from dataclasses import dataclass

from maple_data.pages.contamination import Questions
from maple_data.pages.outcome import PageContent, storable


@dataclass(frozen=True)
class Filters:
    """The checks that a page must pass to be stored."""

    min_tokens: int
    max_tokens: int | None
    questions: Questions | None

    def reason(self, page: PageContent) -> tuple[str, str | None] | None:
        """The reason and detail for the ledger, or None to keep the page."""
        tokens = int(page.mask.sum())
        if tokens == 0:
            return "blank", None
        if tokens < self.min_tokens:
            return "too_few_tokens", None
        if self.max_tokens is not None and tokens > self.max_tokens:
            return "too_many_tokens", None
        if self.questions is not None and (question := self.questions.match(page.text)):
            return "contaminated", storable(question)
        return None
