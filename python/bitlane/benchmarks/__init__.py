"""Benchmarks and profiles of kernels and of whole models."""
