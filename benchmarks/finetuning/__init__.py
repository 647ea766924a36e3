"""Fine-tuning jobs through the HuggingFace Trainer: `python -m benchmarks.finetuning --help`."""
