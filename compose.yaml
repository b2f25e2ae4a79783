# A whole run on one machine: `docker compose up`, then open
#   http://127.0.0.1:8470/#token=local-only-admin-token
# It needs Compose version 2. Choices such as LEARNERS=6 last if they are written in a file named .env.
# Every password and token in this file is public. They are for this machine alone, so every port binds to loopback.
name: farflung

x-farflung: &farflung
  image: farflung:local
  pull_policy: never # `init` builds it
  init: true
  entrypoint: [] # the image's own init is then not needed
  restart: on-failure
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: &environment
    FARFLUNG_STORE: ${FARFLUNG_RUN:+s3://farflung/${FARFLUNG_RUN}}
    FARFLUNG_STORE_FILE: /var/lib/farflung/store # the run that was last named
    FARFLUNG_REDIS: redis://:local-only-password@redis:6379
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_ACCESS_KEY_ID: local-only-user
    AWS_SECRET_ACCESS_KEY: local-only-password
    AWS_DEFAULT_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"
  volumes: ["names:/var/lib/farflung"]
  depends_on:
    init: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-checks: &checks
  interval: 3s
  timeout: 5s
  retries: 5
  start_period: 2m

services:
  minio:
    # MinIO's own images have been withdrawn. Silo is its maintained fork.
    image: ${MINIO_IMAGE:-pgsty/silo:RELEASE.2026-11-12T00-00-00Z@sha256:c20d112390b9a9ce8c11b8af95ad35bcaa62f4759663c09c936cd8d2b511f329}
    command: [server, /data, --address, "0.0.0.0:9000"]
    restart: on-failure
    environment:
      MINIO_ROOT_USER: local-only-user
      MINIO_ROOT_PASSWORD: local-only-password
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:${MINIO_PORT:-9000}:9000"]
    volumes: ["store:/data"]
    healthcheck:
      <<: *checks
      test: ${MINIO_HEALTHCHECK:-silo healthcheck ready}

  redis:
    # It keeps nothing: the bucket is the truth.
    image: redis:8.2.1-alpine
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --requirepass, local-only-password]
    restart: on-failure
    environment:
      REDISCLI_AUTH: local-only-password
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    healthcheck:
      <<: *checks
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  init:
    <<: *farflung
    build:
      context: .
      dockerfile: infra/Dockerfile
      args:
        DEVICE: ${DEVICE:-cpu}
    command: [python, infra/compose/prepare_run.py]
    environment:
      <<: *environment
      RUN_SETTINGS: ${RUN_SETTINGS-fragments=4}
      DASHBOARD: http://127.0.0.1:${ADMIN_PORT:-8470}/#token=local-only-admin-token
    restart: "no"
    depends_on:
      minio: {condition: service_healthy}

  synchronizer:
    <<: *farflung
    command: [farflung, sync, --linger, --follow, --health-port, "8471"]
    deploy: {replicas: 2}
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8471/readyz')"]

  admin:
    <<: *farflung
    command: [farflung, admin, --host, 0.0.0.0, --port, "8470"]
    environment:
      <<: *environment
      FARFLUNG_ADMIN_TOKEN: local-only-admin-token
      FARFLUNG_VIEWER_TOKEN: local-only-viewer-token
    ports: ["127.0.0.1:${ADMIN_PORT:-8470}:8470"]
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8470/readyz')"]

  learner:
    <<: *farflung
    command: [python, infra/compose/take_name.py, /var/lib/farflung, python, infra/compose/built_in.py, train, --threads, "1"]
    deploy: {replicas: "${LEARNERS:-3}"}
    # A learner that is told to stop waits up to 60 s for its last work to merge.
    stop_grace_period: 75s
    depends_on:
      synchronizer: {condition: service_healthy}

  evaluator:
    <<: *farflung
    command: [python, infra/compose/built_in.py, evaluate, --threads, "1"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    restart: on-failure
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["./infra/monitoring/prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
    depends_on:
      admin: {condition: service_healthy}

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.3.1
    restart: on-failure
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_ADMIN_PASSWORD: local-only-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/farflung.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes: ["./infra/monitoring/grafana:/etc/grafana/provisioning:ro"]
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
    depends_on:
      prometheus: {condition: service_healthy}

volumes:
  store:
  names:
  metrics:
