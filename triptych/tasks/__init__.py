"""Tasks: what a request does, written once over stages. They import no torch."""
