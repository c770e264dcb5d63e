# The model is gated: accept its licence on the hub, and run `hf auth login`.
extends: ../qwen2.5-1.5b/maple.yaml
output: runs/llama3.1-8b/maple
model: {llm: meta-llama/Llama-3.1-8B, mar: large}
runtime: {activation_checkpointing: true}
