global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: app-supervisor
    static_configs:
      - targets: ["supervisor:9464"]
