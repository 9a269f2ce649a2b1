"""A request's costs, prefixes and leases. The choice of backend is in lua/lib/scheduling."""
