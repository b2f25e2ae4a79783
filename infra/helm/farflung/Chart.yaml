apiVersion: v2
name: farflung
description: One site of a Farflung run. The home site has the synchronizers and the admin service; any other has learners.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
