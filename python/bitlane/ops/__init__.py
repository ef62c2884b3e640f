"""The operators, and their CPU implementations."""
