# docker compose -f docker/compose.yaml up --build
# Two nodes of one CPU rank each. `docker compose stop` saves, and `up` resumes.
name: pmoe

x-node: &node
  build: {context: .., dockerfile: docker/cpu.Dockerfile}
  entrypoint: [torchrun, --nnodes=2, --master-addr=node0, --master-port=29500]
  volumes: ["runs:/work/runs"]
  init: true
  stop_grace_period: 60s

services:
  node0:
    <<: *node
    hostname: node0
    command: [--node-rank=0, -m, pmoe, train, demo, parallel.expert_ranks=2, parallel.threads=1]
  node1:
    <<: *node
    hostname: node1
    command: [--node-rank=1, -m, pmoe, train, demo, parallel.expert_ranks=2, parallel.threads=1]

volumes:
  runs:
