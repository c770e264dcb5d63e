"""The benchmarks as lm-eval tasks, run a few items at a time so that each result can be saved."""

import contextlib
import dataclasses
import logging
import math
import os
import re
from typing import Any

import datasets
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM

from maple_core.errors import MapleError, UsageError
from maple_train.evaluation.benchmarks import LETTERS, Benchmark, Item
from maple_train.evaluation.grader import Grader

Record = dict[str, Any]

# Likelihoods hold batch x length x vocabulary logits, so their batches are bounded by length too.
_LIKELIHOOD_BATCH_CHARACTERS = 24_000


def wrap(llm: Any, tokenizer: Any) -> HFLM:
    """A loaded model as lm-eval's backend, decoding greedily whatever its own defaults say."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    defaults = llm.generation_config
    llm.generation_config = transformers.GenerationConfig(
        bos_token_id=defaults.bos_token_id, eos_token_id=defaults.eos_token_id
    )
    return HFLM(llm, tokenizer=tokenizer, softmax_dtype=torch.float32)


class _Task(ConfigurableTask):
    """A task on items in memory. `record` turns the model's output for one item into its result."""

    def __init__(self, lm: HFLM, items: list[Item], **config: Any) -> None:
        self.lm, self.items = lm, {item.id: item for item in items}
        self.records: dict[str, Record] = {item.id: {"id": item.id} for item in items}
        super().__init__(config={"task": "maple", "test_split": "test", "metric_list": [], **config})

    def download(self, *args: Any, **kwargs: Any) -> None:
        self.dataset = {"test": datasets.Dataset.from_list([_doc(item) for item in self.items.values()])}

    def run(self, batch_size: int, chat: bool = False) -> list[Record]:
        self.lm.batch_size_per_gpu = batch_size
        try:
            # lm-eval draws three progress bars a call, and has no switch for them.
            with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
                evaluate(
                    self.lm,
                    {"tasks": {"maple": self}},
                    bootstrap_iters=0,
                    apply_chat_template=chat,
                    fewshot_as_multiturn=chat,
                )
        except torch.OutOfMemoryError:
            raise MapleError("The device ran out of memory. Run again with a lower --batch-size.") from None
        return list(self.records.values())

    def likelihood_batch_size(self, batch_size: int, longest: int) -> int:
        """On a CPU one sequence already fills the cores, and a batch only adds padding."""
        on_cpu = self.lm.device.type == "cpu"
        return 1 if on_cpu else max(1, min(batch_size, _LIKELIHOOD_BATCH_CHARACTERS // longest))


class _Accuracy(_Task):
    """Few-shot pass@1: a greedy solution for the grader, or the likeliest option letter."""

    def __init__(
        self, lm: HFLM, benchmark: Benchmark, items: list[Item], grader: Grader, chat: bool, new_tokens: int
    ) -> None:
        self.benchmark, self.grader = benchmark, grader
        config: dict[str, Any] = {
            "doc_to_text": lambda doc: _prompt(doc, chat),
            "doc_to_target": _worked_answer,
            "fewshot_config": {"sampler": "first_n", "samples": []},
            "num_fewshot": benchmark.shots,
        }
        if items[0].choices:
            self.room = lm.max_length - 2
            config |= {
                "output_type": "multiple_choice",
                "doc_to_choice": lambda doc: list(LETTERS[: len(doc["choices"])]),
                "doc_to_target": lambda doc: LETTERS.index(doc["answer"]),
            }
        else:
            new_tokens = min(new_tokens, lm.max_length // 2)
            self.room = lm.max_length - new_tokens
            settings = {"until": ["\nProblem:"], "do_sample": False, "max_gen_toks": new_tokens}
            config |= {"output_type": "generate_until", "generation_kwargs": settings}
        super().__init__(lm, items, **config)

    def fewshot_context(self, doc: Record, num_fewshot: int, **options: Any) -> str:
        """The prompt with as many whole examples as fit. lm-eval would cut one off in mid-sentence."""
        self.sampler.replace_df([_doc(example) for example in self.benchmark.examples(self.items[doc["id"]])])
        for shots in range(num_fewshot, -1, -1):
            prompt: str = super().fewshot_context(doc, num_fewshot=shots, **options)
            if fits := len(self.lm.tok_encode(prompt)) <= self.room:
                break
        self.records[doc["id"]] |= {"prompt": prompt, "shots": shots, "too_long": not fits}
        return prompt

    def process_results(self, doc: Record, results: list[Any]) -> Record:
        if doc["choices"]:
            scores = [_finite(likelihood) for likelihood, _ in results]
            letter = LETTERS[scores.index(max(scores))]
            outcome = {"response": letter, "log_likelihoods": scores, "correct": letter == doc["answer"]}
        else:
            response = results[0]
            # Text can tokenise a little shorter than it was generated.
            cut_off = len(self.lm.tok_encode(response)) >= 0.97 * (self.lm.max_length - self.room)
            mark = dataclasses.asdict(self.grader.mark(response, doc["answer"]))
            outcome = {"response": response, "cut_off": cut_off, **mark}
        self.records[doc["id"]] |= {"gold": doc["answer"], **outcome}
        return {}


class _BitsPerByte(_Task):
    """The reference solution's likelihood after its question alone, the same text for every model."""

    def __init__(self, lm: HFLM, items: list[Item]) -> None:
        super().__init__(
            lm,
            items,
            output_type="loglikelihood",
            doc_to_text=lambda doc: f"Problem: {doc['question']}\nSolution:",
            doc_to_target=lambda doc: f" {doc['solution']}",
        )

    def construct_requests(self, doc: Record, ctx: str, **options: Any) -> list[Instance]:
        """One request, or several windows that together cover a solution longer than the context."""
        target = self.doc_to_target(doc)
        fits = len(self.lm.tok_encode(ctx + target)) <= self.lm.max_length
        self.records[doc["id"]] |= {"prompt": ctx, "solution": target, "too_long": not fits}
        requests = []
        for index, piece in enumerate([target] if fits else self._pieces(target)):
            requests.append(Instance("loglikelihood", doc, (ctx, piece), index, options["metadata"]))
            ctx += piece
        return requests

    def _pieces(self, text: str) -> list[str]:
        if len(self.lm.tok_encode(text)) <= self.lm.max_length // 2:
            return [text]
        middle = len(text) // 2
        space = text.find(" ", middle, middle + middle // 2)
        cut = len(text[:space].rstrip()) if space > 0 and text[:space].strip() else middle
        return self._pieces(text[:cut]) + self._pieces(text[cut:])

    def process_results(self, doc: Record, results: list[Any]) -> Record:
        bits = -sum(_finite(likelihood) for likelihood, _ in results) / math.log(2)
        self.records[doc["id"]] |= {"bits": bits, "bytes": len(self.doc_to_target(doc).encode())}
        return {}


def accuracy(
    lm: HFLM,
    benchmark: Benchmark,
    items: list[Item],
    grader: Grader,
    chat: bool,
    max_new_tokens: int,
    batch_size: int,
) -> list[Record]:
    """For each item: the prompt, the response, and whether it is `correct`."""
    if chat and not lm.tokenizer.chat_template:
        raise UsageError("This model's tokenizer has no chat template. Leave out --chat.")
    task = _Accuracy(lm, benchmark, items, grader, chat, max_new_tokens)
    if items[0].choices:
        longest = max(len(item.question) + sum(map(len, item.choices)) for item in items + benchmark.pool)
        batch_size = task.likelihood_batch_size(batch_size, longest)
    return task.run(batch_size, chat)


def bits_per_byte(lm: HFLM, items: list[Item], batch_size: int) -> list[Record]:
    """For each item: the `bits` and the UTF-8 `bytes` of its reference solution."""
    task = _BitsPerByte(lm, items)
    longest = max(len(item.question + item.solution) for item in items)
    return task.run(task.likelihood_batch_size(batch_size, longest))


def _doc(item: Item) -> Record:
    return dataclasses.asdict(item) | {"choices": list(item.choices)}


def _prompt(doc: Record, chat: bool) -> str:
    if doc["choices"]:
        options = "".join(
            f"{letter}. {text}\n" for letter, text in zip(LETTERS, doc["choices"], strict=False)
        )
        return f"Question: {doc['question']}\n{options}Answer:"
    return doc["question"] if chat else f"Problem: {doc['question']}\nSolution:"


def _worked_answer(doc: Record) -> str:
    """An example's solution, ending in a form that the model can copy and the grader can read."""
    if "\\boxed" in doc["solution"] or "####" in doc["solution"]:
        return str(doc["solution"])
    answer = re.sub(r"(?<!\\)\$", "", doc["answer"])
    return f"{doc['solution']}\nThe final answer is $\\boxed{{{answer}}}$."


def _finite(likelihood: float) -> float:
    if not math.isfinite(likelihood):
        raise MapleError("The model's likelihoods are not finite. Its weights may be damaged.")
    return likelihood
