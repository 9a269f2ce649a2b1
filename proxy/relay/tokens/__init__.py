"""POST /generate: token ids in and out, as a completion that a stock engine can serve."""
