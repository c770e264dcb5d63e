"""Everything that a config's `data` names, opened, tokenised and split into training and held-out streams."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maple_core.errors import MapleError, UsageError
from maple_core.textfiles import TABLE_SUFFIXES
from maple_data.dataset import Dataset, open_dataset
from maple_train.config import TEXT_LAYER, TextSource, TrainConfig
from maple_train.config_file import TEXT_SUFFIXES
from maple_train.data.chat import ensure_chat_template
from maple_train.data.holdout import hold_out, validation_order
from maple_train.data.pages import (
    PagePool,
    check_same_vae,
    checksums_digest,
    document_hashes,
    held_out_pages,
    split_pages,
)
from maple_train.data.planner import Pool, Stream, source_weights
from maple_train.data.sources import Located, Piece, locate, pieces, records
from maple_train.data.text import TextPool
from maple_train.data.token_cache import (
    Encoded,
    cached_corpus,
    default_cache,
    encode_chats,
    encode_pieces,
    tokenizer_identity,
)

logger = logging.getLogger(__name__)

CONFIG_KEYS = {"image": "data.pages", "text": "data.text", "sft": "data.sft"}


@dataclass(frozen=True)
class Inputs:
    """The mappings are by stream: `image`, `text` and `sft`."""

    datasets: list[Dataset] = field(default_factory=list)
    training: dict[str, Stream] = field(default_factory=dict)
    held_out: dict[str, Stream] = field(default_factory=dict)
    fingerprints: dict[str, list[Any]] = field(default_factory=dict)
    """What a resumed run must find unchanged: each source's content and weight."""
    pins: dict[str, str] = field(default_factory=dict)
    """The exact revision of each hub source, by its name in the config."""


def open_inputs(
    config: TrainConfig, tokenizer: Any, vocabulary: int, limit: int, pins: Mapping[str, str]
) -> Inputs:
    """`limit` is the longest sequence in tokens, and `pins` those that an earlier start recorded."""
    opener = _Opener(config, tokenizer, vocabulary, limit, pins)
    if config.uses("image"):
        opener.add_pages()
    if config.data.text_sources:
        opener.add_text("text", config.data.text_sources)
    if config.data.sft:
        opener.add_text("sft", config.data.sft)
    return opener.inputs


_Split = tuple[TextPool, TextPool]


class _Opener:
    def __init__(
        self, config: TrainConfig, tokenizer: Any, vocabulary: int, limit: int, pins: Mapping[str, str]
    ) -> None:
        self.config, self.tokenizer, self.vocabulary, self.limit, self.pins = (
            config,
            tokenizer,
            vocabulary,
            limit,
            pins,
        )
        self.inputs, self.tokenizer_identity = Inputs(), tokenizer_identity(tokenizer)
        self.held: list[NDArray[np.bool_]] = []
        if config.uses("image") or any(source.path == TEXT_LAYER for source in config.data.text_sources):
            self._open_datasets()

    def _open_datasets(self) -> None:
        datasets = self.inputs.datasets
        for source in self.config.data.pages:
            datasets.append(open_dataset(self.pins.get(source.path, source.path)))
            if not len(datasets[-1]):
                raise MapleError(f"data.pages: {source.path} holds no page. `maple-data info` says why.")
            if source.path.startswith("hf://"):
                self.inputs.pins[source.path] = datasets[-1].location
        check_same_vae(datasets)
        self.held, by_document = held_out_pages(datasets, self.config.validation.fraction)
        count = sum(int(held.sum()) for held in self.held)
        if count and not by_document:
            logger.warning(
                "There are too few documents to hold out whole ones, so %d single pages are held out by "
                "page. Their neighbours are trained on, which flatters the validation losses.",
                count,
            )

    def add_pages(self) -> None:
        config, datasets = self.config, self.inputs.datasets
        splits = [
            [PagePool(dataset, pages, config.objective, self.limit) for pages in split_pages(dataset, held)]
            for dataset, held in zip(datasets, self.held, strict=True)
        ]
        given = [source.weight for source in config.data.pages]
        weights = source_weights(given, [training.tokens for training, _ in splits])
        self._add(
            "image", splits, weights, [[checksums_digest(data.index.checksum) for data in datasets], given]
        )

    def add_text(self, stream: str, sources: Sequence[TextSource]) -> None:
        groups = [
            self._text_layer(source)
            if (stream, source.path) == ("text", TEXT_LAYER)
            else [self._files(stream, source)]
            for source in sources
        ]
        given = [source.weight for source in sources]
        sizes = [[training.tokens for training, _ in group] for group in groups]
        weights = []
        for weight, tokens in zip(source_weights(given, [sum(size) for size in sizes]), sizes, strict=True):
            # The text layer of several datasets is mixed as their pages are.
            inner = (
                source_weights([s.weight for s in self.config.data.pages], tokens) if tokens[1:] else [1.0]
            )
            weights += [weight * share / (sum(inner) or 1) for share in inner]
        splits = [split for group in groups for split in group]
        self._add(stream, splits, weights, [[training.corpus.fingerprint for training, _ in splits], given])

    def _add(
        self, stream: str, splits: Sequence[Sequence[Pool]], weights: list[float], fingerprint: list[Any]
    ) -> None:
        training, held_out = (Stream(pools, weights, stream == "text") for pools in zip(*splits, strict=True))
        if training.tokens:
            self.inputs.training[stream], self.inputs.fingerprints[stream] = training, fingerprint
        elif self.config.uses(stream):
            scans = " Scans have no text layer: name text files there, or set image_ratio: 1." * (
                stream == "text"
            )
            raise UsageError(f"{CONFIG_KEYS[stream]} holds nothing to train on.{scans}")
        if held_out.tokens:
            self.inputs.held_out[stream] = held_out
        elif self.config.validation.fraction and training.tokens:
            logger.warning(
                "%s is too small to hold any of it out, so it has no validation.", CONFIG_KEYS[stream]
            )

    def _pool(self, key: Any, label: str, encode: Callable[[], Iterable[Encoded]]) -> TextPool:
        cache = self.config.data.cache or default_cache()
        corpus = cached_corpus(cache, [self.tokenizer_identity, key], label, encode)
        if corpus.largest_token >= self.vocabulary:
            raise MapleError(
                f"The tokenizer gives token {corpus.largest_token} for {label}, but the model has only "
                f"{self.vocabulary} embeddings. Resize them, or use the model's own tokenizer."
            )
        return TextPool.of(corpus, self.limit)

    def _text_layer(self, source: TextSource) -> list[_Split]:
        return [
            self._one_text_layer(*pair, source.limit)
            for pair in zip(self.inputs.datasets, self.held, strict=True)
        ]

    def _one_text_layer(self, dataset: Dataset, held: NDArray[np.bool_], limit: int | None) -> _Split:
        pages = range(len(dataset))[:limit]
        pool = self._pool(
            [dataset.fingerprint, checksums_digest(dataset.index.text_checksum), len(pages)],
            f"the text layer of {dataset.location}",
            lambda: encode_pieces(self.tokenizer, (Piece(dataset.text(page).strip()) for page in pages)),
        )
        if not pool.tokens:
            logger.warning("No page of %s has a text layer, so it gives no text.", dataset.location)
        return _split(pool, held[pool.document], document_hashes(dataset)[pool.document])

    def _files(self, stream: str, source: TextSource) -> _Split:
        located = locate(
            source, TABLE_SUFFIXES if stream == "sft" else TEXT_SUFFIXES, self.pins.get(source.path)
        )
        if located.hub:
            self.inputs.pins[source.path] = located.hub[1]
        pool = self._chats(located) if stream == "sft" else self._documents(located)
        hashes = pool.corpus.hashes[pool.document]
        held, by_document = hold_out(hashes, pool.part, self.config.validation.fraction)
        if held.any() and not by_document and pool.part.any():
            logger.warning(
                "%s has too few documents to hold out whole ones, so parts are held out.", source.path
            )
        return _split(pool, held, hashes)

    def _documents(self, located: Located) -> TextPool:
        path = located.source.path
        pool = self._pool(located.identity, path, lambda: encode_pieces(self.tokenizer, pieces(located)))
        if not pool.tokens:
            raise UsageError(f"data.text: {path} holds no text.")
        if empty := len(pool.corpus.ends) - int((pool.part == 0).sum()):
            logger.warning("%s: %d of %d documents are empty.", path, empty, len(pool.corpus.ends))
        return pool

    def _chats(self, located: Located) -> TextPool:
        source, tokenizer = located.source, self.tokenizer
        if ensure_chat_template(tokenizer):
            logger.info(
                "The tokenizer has no chat template. A plain one is used, and exported with the model."
            )
        key = [located.identity, tokenizer.chat_template]
        pool = self._pool(key, source.path, lambda: encode_chats(tokenizer, records(located), source.field))
        rows, too_long = len(pool.corpus.ends), np.unique(pool.document[pool.part > 0])
        if len(too_long):
            longest = int(np.diff(pool.corpus.ends, prepend=0).max())
            problem = (
                f"data.sft: {len(too_long)} of the {rows} rows of {source.path}, first row "
                f"{too_long[0] + 1}, are longer than a sequence ({self.limit} tokens) and are left out, "
                "since a part of a row would teach an answer without its prompt. To keep all, raise "
                f"batch.tokens and model.context to {longest}."
            )
            if len(too_long) == rows:
                raise UsageError(problem)
            logger.warning("%s", problem)
        if not rows:
            raise UsageError(f"data.sft: {source.path} holds no row.")
        return pool.take(~np.isin(pool.document, too_long))


def _split(pool: TextPool, held: NDArray[np.bool_], hashes: NDArray[np.uint64]) -> _Split:
    runs = np.flatnonzero(held)
    return pool.take(~held), pool.take(runs[validation_order(hashes[runs], pool.start[runs])])
