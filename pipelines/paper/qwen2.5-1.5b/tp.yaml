# Text pretraining, the baseline: joint's optimiser, schedule and batch, with no images.
extends: maple.yaml
output: runs/qwen2.5-1.5b/tp
stages:
  - {kind: text, steps: 100000}
