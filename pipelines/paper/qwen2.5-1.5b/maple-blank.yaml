# One text, typeset into clean pages. Its text steps read the same documents as tp-blank.yaml.
extends: maple.yaml
output: runs/qwen2.5-1.5b/maple-blank
data: {pages: data/blank-pages, text: data/blank/text.jsonl}
