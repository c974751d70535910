"""Small helpers that the edges and the programs share."""
