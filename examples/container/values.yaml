# Give this to Helm after learners.yaml, once the Dockerfile beside it is built and pushed.
image: registry.example.com/my-learner:1
learners:
  command: [farflung, run, --, python, train.py]
