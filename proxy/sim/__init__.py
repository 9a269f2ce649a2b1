"""The simulated engine and the demo. The serving path never imports this package."""
