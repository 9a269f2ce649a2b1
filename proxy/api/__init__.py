"""HTTP in: inference, admin and status routes, and who may call them."""
