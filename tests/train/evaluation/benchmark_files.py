"""Small benchmarks in the real ones' formats."""

import json


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def sums(numbers):
    return [
        {
            "question": f"Tom has {n} pens and buys 2. How many now?",
            "answer": f"{n}+2=<<{n}+2={n + 2}>>{n + 2}\n#### {n + 2}",
        }
        for n in numbers
    ]


def write_benchmarks(folder):
    write_rows(folder / "gsm8k_test.jsonl", sums(range(6)))
    write_rows(folder / "gsm8k_train_9.jsonl", sums(range(4, 13)))  # two of these are test questions
    doubles = [
        {
            "problem": f"Find twice ${n}$ × 1.",
            "solution": f"It is $\\boxed{{{2 * n}}}$ — é.",
            "answer": str(2 * n),
        }
        for n in range(10)
    ]
    write_rows(folder / "math500.jsonl", doubles)
    choices = [
        {"question": f"Which is {n}?", "choices": [n, 20, 30, 40][: 3 + n % 2], "answer": 0}
        for n in range(10)
    ]
    write_rows(folder / "mmlu_math.jsonl", choices)
    return folder
