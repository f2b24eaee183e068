"""`triptych compare`, which shows several parsers side by side on the same pages."""
