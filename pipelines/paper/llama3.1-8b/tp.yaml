extends: [maple.yaml, ../qwen2.5-1.5b/tp.yaml]
output: runs/llama3.1-8b/tp
