# Instruction tuning after MAPLE: the same optimiser, and a much shorter run.
extends: maple.yaml
output: runs/qwen2.5-1.5b/maple-sft
model: {start_from: runs/qwen2.5-1.5b/maple}
data: {pages: [], text: [], sft: data/sft.jsonl}
stages:
  - {kind: sft, epochs: 2, warmup_steps: 20}
