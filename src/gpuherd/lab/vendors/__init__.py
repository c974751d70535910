"""Simulated kernel drivers: one module or package for each GPU vendor."""
