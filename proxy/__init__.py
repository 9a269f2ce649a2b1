"""A replicated load balancer for disaggregated LLM serving."""
