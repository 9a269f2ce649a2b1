apiVersion: v2
name: pd-proxy
description: A replicated load balancer for disaggregated LLM serving
version: 0.1.0
appVersion: 0.1.0
