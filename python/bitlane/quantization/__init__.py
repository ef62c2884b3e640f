"""Quantization of whole models: module matching, replacement and checkpoint layouts."""
