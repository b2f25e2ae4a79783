apiVersion: 1
providers:
  - name: farflung
    type: file
    options: {path: /etc/grafana/provisioning/dashboards}
