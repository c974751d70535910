"""Why a pod got no GPU, in words, and what would fix it."""
