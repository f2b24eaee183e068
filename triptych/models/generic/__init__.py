"""The generic family: any model of transformers, with its own processor and modules, on our paged attention."""
