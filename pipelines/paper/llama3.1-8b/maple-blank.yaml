extends: [maple.yaml, ../qwen2.5-1.5b/maple-blank.yaml]
output: runs/llama3.1-8b/maple-blank
