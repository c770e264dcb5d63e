# The same instruction tuning, after the baseline.
extends: maple-sft.yaml
output: runs/qwen2.5-1.5b/tp-sft
model: {start_from: runs/qwen2.5-1.5b/tp}
