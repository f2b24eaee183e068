"""Image generation: the kind, its task, the stages that all back ends share, and the back ends."""
