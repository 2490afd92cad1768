# bertline run examples/xquad.yaml
# XQuAD (Artetxe et al., CC BY-SA 4.0) is in the repository google-deepmind/xquad.
# The checkpoint can answer already, so it is only judged and shipped.
task: qa
data: ../data/xquad/xquad.en.json
encoder: distilbert/distilbert-base-cased-distilled-squad
freeze_encoder: true
out: ../out/xquad
