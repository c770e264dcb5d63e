extends: [maple.yaml, ../qwen2.5-1.5b/maple-sft.yaml]
output: runs/internlm2-1.8b/maple-sft
model: {start_from: runs/internlm2-1.8b/maple}
