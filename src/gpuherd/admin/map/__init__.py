"""The page that `gpuherd map` writes."""
