"""Speed and perplexity benchmarks of whole transformers models."""
