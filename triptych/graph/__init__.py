"""How a task calls its stages, wherever they run, and what a kind of model declares."""
