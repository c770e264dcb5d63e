import dataclasses
import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from maple_core.errors import MapleError
from maple_train.cli import app
from maple_train.evaluation.benchmarks import load_benchmark
from maple_train.evaluation.results import read_outputs, read_results
from maple_train.evaluation.runner import Options, evaluate
from tests.train.evaluation.benchmark_files import sums, write_benchmarks, write_rows


@pytest.fixture
def options(tmp_path):
    data = write_benchmarks(tmp_path / "data")
    return Options(["gsm8k"], data, max_new_tokens=6, batch_size=4, device="cpu", out=tmp_path / "out")


def outputs(evaluation, task, metric):
    score = evaluation.results[-1].score(task, metric)
    saved = read_outputs(evaluation.folder / score.outputs)
    return [saved[key] for key in score.items]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder).eval(), AutoTokenizer.from_pretrained(folder)


def save(llm, tokenizer, folder):
    llm.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def log_likelihood(llm, tokenizer, prompt, continuation):
    start, ids = len(tokenizer.encode(prompt)), torch.tensor(tokenizer.encode(prompt + continuation))
    return llm(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum().item()


def test_bits_per_byte_equals_a_direct_computation(tiny_llama, options):
    evaluation = evaluate(tiny_llama, dataclasses.replace(options, tasks=["math500"], metrics=["bpb"]))
    items, model = load_benchmark("math500", options.data, 4).items, load(tiny_llama)
    nats = sum(log_likelihood(*model, f"Problem: {i.question}\nSolution:", f" {i.solution}") for i in items)
    score = evaluation.results[0].scores[0]
    assert score.value == pytest.approx(
        -nats / math.log(2) / sum(len(i.solution.encode()) + 1 for i in items)
    )
    assert score.low < score.value < score.high
    assert "4 rows are set aside" in score.notes[0]


def test_a_solution_longer_than_the_context_is_scored_to_its_end(tiny_gpt2, options, tmp_path):
    llm, tokenizer = load(tiny_gpt2)
    for parameter in llm.parameters():
        parameter.data.zero_()  # every token now costs log2(vocabulary) bits
    solution = " ".join(f"step {n}" for n in range(llm.config.n_positions))
    write_rows(options.data / "aime24.jsonl", [{"problem": "Count.", "solution": solution, "answer": 1}])
    options = dataclasses.replace(options, tasks=["aime24"], metrics=["bpb"], shots=0)
    evaluation = evaluate(save(llm, tokenizer, tmp_path / "uniform"), options)
    tokens = len(tokenizer.encode(f" {solution}", add_special_tokens=False))
    assert outputs(evaluation, "aime24", "bpb")[0]["bits"] == pytest.approx(
        tokens * math.log2(llm.config.vocab_size), rel=1e-5
    )
    assert "scored in windows" in evaluation.results[0].scores[0].notes[-1]


def test_multiple_choice_takes_the_likeliest_letter(tiny_llama, options):
    evaluation = evaluate(tiny_llama, dataclasses.replace(options, tasks=["mmlu_math"], shots=1))
    model = load(tiny_llama)
    for record in outputs(evaluation, "mmlu_math", "accuracy"):
        letters = "ABCD" if "D. 40\nAnswer:" in record["prompt"][-14:] else "ABC"
        expected = {letter: log_likelihood(*model, record["prompt"], f" {letter}") for letter in letters}
        assert record["log_likelihoods"] == pytest.approx(list(expected.values()), abs=1e-4)
        assert record["correct"] == (max(expected, key=expected.get) == "A")
        assert record["prompt"].count("Answer: A\n\n") == 1


def test_a_model_that_knows_some_answers_is_credited_with_exactly_those(tiny_llama, options, tmp_path):
    llm, tokenizer = load(tiny_llama)
    # It learns to say 4 to everything, and to run on into an invented problem.
    text = " #### 4\n\nProblem: x\nSolution: #### 5"
    batches = [
        torch.tensor([tokenizer.encode(f"Problem: {row['question']}\nSolution:{text}")])
        for row in sums(range(6))
    ]
    optimiser = torch.optim.Adam(llm.parameters(), 0.01)
    for ids in batches * 20:
        optimiser.zero_grad()
        llm(ids, labels=ids).loss.backward()
        optimiser.step()
    llm.generation_config.update(do_sample=True, temperature=5.0, max_new_tokens=1)  # must be ignored
    options = dataclasses.replace(options, shots=0, metrics=["accuracy"], max_new_tokens=40)
    evaluation = evaluate(save(llm, tokenizer, tmp_path / "parrot"), options)
    records = outputs(evaluation, "gsm8k", "accuracy")
    assert {record["response"].strip() for record in records} == {"#### 4"}
    assert [record["gold"] for record in records if record["correct"]] == ["4"]
    assert evaluation.results[0].scores[0].value == 1 / 6


def test_options_can_be_keywords_and_plain_strings(tiny_llama, options):
    by_object = evaluate(tiny_llama, dataclasses.replace(options, metrics=["bpb"]), limit=2)
    by_keyword = evaluate(
        tiny_llama, tasks="GSM8K,", data=str(options.data), metrics="bpb", limit=2, out=str(options.out)
    )
    assert by_keyword == by_object and len(by_keyword.score("gsm8k", "bpb").items) == 2
    assert by_keyword.score("gsm8k") is None and "bits per byte" in str(by_keyword)
    with pytest.raises(MapleError, match="ends, last or all"):
        evaluate(tiny_llama, checkpoints="final")


def test_batching_changes_no_response(tiny_llama, options, tmp_path):
    options = dataclasses.replace(options, tasks=["math500"], metrics=["accuracy"], shots=1)
    write_rows(
        options.data / "math500.jsonl", [{"problem": "Add one. " * n, "answer": n} for n in range(1, 7)]
    )
    alone = evaluate(tiny_llama, dataclasses.replace(options, batch_size=1, out=tmp_path / "alone"))
    assert outputs(evaluate(tiny_llama, options), "math500", "accuracy") == outputs(
        alone, "math500", "accuracy"
    )


def test_examples_that_do_not_fit_are_left_out_whole_and_counted(tiny_gpt2, options):
    llm, tokenizer = load(tiny_gpt2)
    padding = "so " * (llm.config.n_positions // 3 // len(tokenizer.encode("so so")) * 2)
    write_rows(
        options.data / "gsm8k_train_9.jsonl",
        [row | {"answer": padding + row["answer"]} for row in sums(range(9, 14))],
    )
    evaluation = evaluate(tiny_gpt2, dataclasses.replace(options, metrics=["accuracy"], limit=2))
    for record in outputs(evaluation, "gsm8k", "accuracy"):
        assert 0 < record["shots"] == record["prompt"].count("####") < 4
        assert record["prompt"].startswith("Problem: Tom")
    assert "2 of 2 items got fewer examples" in " ".join(evaluation.results[0].scores[0].notes)


def test_the_chat_template_makes_each_example_a_turn(tiny_llama, options, tmp_path):
    llm, tokenizer = load(tiny_llama)
    tokenizer.chat_template = None
    options = dataclasses.replace(options, metrics=["accuracy"], chat=True, shots=2, limit=1)
    with pytest.raises(MapleError, match="no chat template"):
        evaluate(save(llm, tokenizer, tmp_path / "plain"), options)
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
    [record] = outputs(evaluate(save(llm, tokenizer, tmp_path / "chat"), options), "gsm8k", "accuracy")
    assert record["prompt"].count("[user]Tom") == record["prompt"].count("[assistant]") == 3


def test_resuming_keeps_saved_outputs_and_redoes_a_torn_one(tiny_llama, options):
    options = dataclasses.replace(options, metrics=["bpb"])
    first = evaluate(tiny_llama, dataclasses.replace(options, limit=3))
    file = first.folder / first.results[0].scores[0].outputs
    kept, *_, torn = map(json.loads, file.read_text().splitlines())
    file.write_text(file.read_text().replace(json.dumps(kept), json.dumps(kept | {"bits": -1}))[:-20])
    after = {record["id"]: record for record in outputs(evaluate(tiny_llama, options), "gsm8k", "bpb")}
    assert after[kept["id"]]["bits"] == -1
    assert after[torn["id"]] == torn
    assert len(after) == len(list(map(json.loads, file.read_text().splitlines()))) == 6


def test_resuming_grades_saved_responses_again(tiny_llama, options):
    options = dataclasses.replace(options, metrics=["accuracy"], limit=1)
    first = evaluate(tiny_llama, options)
    file = first.folder / first.score("gsm8k").outputs
    record = json.loads(file.read_text())
    write_rows(file, [record | {"response": f"#### {record['gold']}", "correct": False}])
    assert evaluate(tiny_llama, options).score("gsm8k").value == 1
    assert json.loads(file.read_text())["correct"] is True


def test_other_weights_or_settings_never_reuse_outputs(tiny_llama, options, tmp_path):
    llm, tokenizer = load(tiny_llama)
    options = dataclasses.replace(options, limit=2)
    before = evaluate(save(llm, tokenizer, tmp_path / "model"), options).results[0]
    two_shot = evaluate(tmp_path / "model", dataclasses.replace(options, shots=2))
    assert [record["shots"] for record in outputs(two_shot, "gsm8k", "accuracy")] == [2, 2]
    llm.get_input_embeddings().weight.data *= 3
    after = evaluate(save(llm, tokenizer, tmp_path / "model"), options).results[0]
    assert after.score("gsm8k", "bpb").value != before.score("gsm8k", "bpb").value


def test_a_run_is_scored_from_its_base_model_to_its_export(trained_run, tiny_llama, options, tmp_path):
    options = dataclasses.replace(options, metrics=["bpb"], limit=3)
    results = evaluate(trained_run, dataclasses.replace(options, checkpoints="all")).results
    base, exported = (
        evaluate(folder, dataclasses.replace(options, out=tmp_path / "plain")).results[0].scores[0].value
        for folder in (tiny_llama, trained_run / "model")
    )
    assert (results[0].step, results[-1].step) == (0, 6)
    assert not {1, 2} & {result.step for result in results}  # warm-up leaves the LLM as it was
    assert (results[0].scores[0].value, results[-1].scores[0].value) == pytest.approx((base, exported))
    assert base != exported


def test_the_command_prints_scores_with_intervals_and_keeps_other_tasks(text_run, options, tmp_path):
    run = shutil.copytree(text_run, tmp_path / "run", ignore=shutil.ignore_patterns("eval"))
    arguments = ["eval", str(run), "--data", str(options.data), "--limit", "2", "--max-new-tokens", "4"]
    result = CliRunner().invoke(app, [*arguments, "--tasks", "GSM8K,mmlu_math", "--json"])
    scores = json.loads(result.stdout)["scores"]
    assert len(scores) == 8
    assert all(s["items"] == 2 and s["low"] <= s["value"] <= s["high"] for s in scores)
    assert "4 rows are set aside" in CliRunner().invoke(app, [*arguments, "--tasks", "math500"]).stdout
    assert {score.task for score in read_results(run / "eval")[-1].scores} == {
        "gsm8k",
        "mmlu_math",
        "math500",
    }


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--limit", "0"], "--limit must be at least 1"),
        (["--metrics", "acuracy"], "Did you mean 'accuracy'"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--checkpoints", "all"], "not a training run"),
        (["--tasks", "aime24"], "has no file for aime24"),
    ],
)
def test_bad_usage_is_a_sentence_and_exit_code_2(tiny_llama, options, extra, message):
    result = CliRunner().invoke(app, ["eval", str(tiny_llama), "--data", str(options.data), "--json", *extra])
    assert result.exit_code == 2
    assert message in json.loads(result.stdout)["error"]


def test_scores_from_a_newer_release_are_refused(tmp_path):
    (tmp_path / "scores.json").write_text('{"format": 99}')
    with pytest.raises(MapleError, match="newer release"):
        read_results(tmp_path)
