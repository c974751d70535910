"""What `gpuherd map` shows. The page reads these structs as JSON, in which a default is left out."""
