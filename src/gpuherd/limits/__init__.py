"""Holds each pod to its share of a GPU, and tells its containers what that share is."""
