# bertline kubeflow schedule examples/kfp.yaml --cron "0 3 * * 1"
# docs/kubeflow.md explains the set-up.
target: kfp
image: registry.example.com/bertline:1
kfp_host: http://localhost:8888
kfp_namespace: ml
volumes: {tickets: /mnt/tickets}
data: /mnt/tickets/weeks
window: 26
out: /mnt/tickets/out
resources:
  all: {cpus: 2, memory_gb: 8}
  trainer: {cpus: 4, memory_gb: 16, gpus: 1}
