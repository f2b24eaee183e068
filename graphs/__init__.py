"""Composition: the Serve application's builder and the command line."""
