global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: farflung
    authorization:
      credentials: local-only-viewer-token
    static_configs:
      - targets: ["admin:8470"]
