extends: [maple.yaml, ../qwen2.5-1.5b/maple-blank.yaml]
output: runs/internlm2-1.8b/maple-blank
