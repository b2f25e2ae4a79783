# Install one release with role=home beside the bucket and Redis, and one with role=learners at each site that trains.
# They are separate releases even in one cluster, so that a learner never holds a synchronizer's permissions.
role: ""

# Built from infra/Dockerfile, or on top of it, and pushed to your own registry.
image: ""
imagePullSecrets: []

# s3://bucket/prefix or gs://bucket/prefix.
store: ""

# Secrets are created outside the chart, and named here.
secrets:
  # Its key `url` is FARFLUNG_REDIS.
  redis: farflung-redis
  # Home only. Its key `admin` is the admin token, and `viewer` the optional read-only one.
  tokens: farflung-tokens
  # Optional. Its keys become variables: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, for a store without identities.
  store: ""
  # Optional. Its keys become files in /etc/farflung, such as a private authority's certificate.
  files: ""

# The service account has the release's name.
identity:
  # An IAM role to take with this cluster's own tokens. It works from any cluster whose issuer the role trusts.
  awsRoleArn: ""
  # For a platform's own scheme, such as iam.gke.io/gcp-service-account.
  annotations: {}

# More variables for every container, such as AWS_DEFAULT_REGION or FARFLUNG_S3_ENDPOINT.
env: {}

nodeSelector: {}
tolerations: []

# Home only: the run is created with these. Change those of a live run with `farflung set`, and leave these as they are.
settings: {}

synchronizer:
  replicas: 2
  # `farflung plan` gives the memory. With two replicas, each needs room for all of it.
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 2Gi}

admin:
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 1Gi}

learners:
  # Unique among the run's sites. Its learners are named REGION-RELEASE-0, REGION-RELEASE-1 and so on.
  region: ""
  replicas: 1
  # Any script that calls farflung.join.
  command: [farflung, train, --log-json]
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 2Gi}
  # How many a node drain may take at once.
  maxUnavailable: 1
  # Longer than leave_timeout_s, so that a learner's last work merges.
  terminationGracePeriodSeconds: 90
  volumes: []
  volumeMounts: []
