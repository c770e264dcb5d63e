# The text of maple-blank.yaml, as tokens only.
extends: tp.yaml
output: runs/qwen2.5-1.5b/tp-blank
data: {pages: [], text: data/blank/text.jsonl}
