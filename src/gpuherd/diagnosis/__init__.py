"""Decisions on what is wrong with an install, and how to sum it up."""
