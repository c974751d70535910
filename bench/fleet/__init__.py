"""Thousands of nodes with simulated GPUs and no kubelet, on a real API server."""
