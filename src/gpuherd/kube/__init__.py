"""The API server: credentials, requests, caches and leader election."""
