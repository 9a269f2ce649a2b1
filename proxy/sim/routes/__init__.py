"""What each of the simulated engine's routes reads and writes, in vLLM's shapes."""
