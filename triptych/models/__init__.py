"""Networks of our own. They know no scheduler, cache layout or server."""
