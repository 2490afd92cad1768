# bertline kubeflow schedule examples/vertex.yaml --cron "0 3 * * 1"
# docs/kubeflow.md explains the set-up.
target: vertex
image: registry.example.com/bertline:1
project: shop
region: europe-west4
service_account: bertline@shop.iam.gserviceaccount.com
data: gs://shop-tickets/weeks
window: 26
out: gs://shop-tickets/out
resources:
  all: {cpus: 2, memory_gb: 8}
  trainer: {cpus: 4, memory_gb: 16, gpus: 1, gpu_type: NVIDIA_TESLA_T4}
