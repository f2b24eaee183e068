"""GPU pools, and the share of them that each stage gets."""
