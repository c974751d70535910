"""Decisions on which settings a node gets, and what nodes and pools report."""
