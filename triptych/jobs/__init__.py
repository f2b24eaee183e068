"""What every bulk job shares: its declaration, its inputs, its rows, and its output folder."""
