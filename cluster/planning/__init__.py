"""The planner: from measured costs and a day of traffic to GPUs, by simulating the real policy."""
