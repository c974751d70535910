"""Sick GPUs: when one has a fault, and which pods have to leave it."""
