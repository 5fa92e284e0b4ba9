"""Photo sources, shards, the manifest and the training sampler."""
