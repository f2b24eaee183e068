"""Model families, one to a folder. They know nothing of schedulers, cache layouts or servers."""
