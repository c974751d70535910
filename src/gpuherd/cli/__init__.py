"""The gpuherd command."""
