# prometheus --config.file=dashboards/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: shapebuckets
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # If the worker has SHAPEBUCKETS_TOKEN set:
    # authorization:
    #   credentials_file: /etc/prometheus/shapebuckets-token
    #
    # On Ray, scrape each replica, in place of static_configs (with a token, repeat it here):
    # http_sd_configs:
    #   - url: http://127.0.0.1:8000/replicas
    #     refresh_interval: 15s
