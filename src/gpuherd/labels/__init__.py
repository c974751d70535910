"""Decisions on what a Node is labelled with."""
