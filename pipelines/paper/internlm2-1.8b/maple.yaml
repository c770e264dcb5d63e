# Not run, not even for a step. InternLM2 runs Python code from its own repository, which may not work
# with the installed transformers. Read that code, and pin what you read with model.revision.
extends: ../qwen2.5-1.5b/maple.yaml
output: runs/internlm2-1.8b/maple
model: {llm: internlm/internlm2-1_8b, trust_remote_code: true}
