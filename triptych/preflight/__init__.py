"""What `triptych check` finds out about a model from its small files alone."""
