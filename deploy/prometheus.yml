# For Prometheus in the Compose network. docs/monitoring.md says what to change elsewhere.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # What each replica counted itself, pd_proxy_*: from every one of them.
  # Where the fleet has keys or tenants, both jobs need the replicas' --status-key, in this file.
  - job_name: pd-proxy
    # authorization: {credentials_file: status.key}
    params:
      engines: ["false"]
    dns_sd_configs:
      - names: [proxy]
        type: A
        port: 8000
        refresh_interval: 10s
    metric_relabel_configs:
      - source_labels: [__name__]
        regex: pd_fleet_.*
        action: drop

  # What any replica would say alike, pd_fleet_* and the engines' metrics: once, through the balancer.
  - job_name: pd-fleet
    # authorization: {credentials_file: status.key}
    static_configs:
      - targets: ["nginx:8080"]
    metric_relabel_configs:
      - source_labels: [__name__]
        regex: pd_proxy_.*
        action: drop
