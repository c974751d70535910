"""Taking a dump of a cluster, and reading one back."""
