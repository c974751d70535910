"""Decisions on how GPUs are offered and who may hold them."""
