# Copy this beside compose.yaml, and every `docker compose` command runs your script in place of the built-in model.
services:
  learner:
    image: my-learner:local
    pull_policy: build
    build: examples/container
    command: [python, infra/compose/take_name.py, /var/lib/farflung, farflung, run, --, python, train.py]
  evaluator:
    deploy: {replicas: 0}
