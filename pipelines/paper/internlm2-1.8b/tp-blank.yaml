extends: [maple.yaml, ../qwen2.5-1.5b/tp-blank.yaml]
output: runs/internlm2-1.8b/tp-blank
