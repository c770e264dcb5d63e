extends: [maple.yaml, ../qwen2.5-1.5b/maple-sft.yaml]
output: runs/llama3.1-8b/maple-sft
model: {start_from: runs/llama3.1-8b/maple}
