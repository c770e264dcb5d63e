extends: [maple.yaml, ../qwen2.5-1.5b/tp-sft.yaml]
output: runs/llama3.1-8b/tp-sft
model: {start_from: runs/llama3.1-8b/tp}
