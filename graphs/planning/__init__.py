"""`triptych profile` and `triptych plan`."""
