# bertline run examples/goemotions.yaml
# GoEmotions (Demszky et al., CC BY 4.0). The second column is a list of ids.
task: multilabel
data: ../data/goemotions/train.tsv
validation_data: ../data/goemotions/dev.tsv
test_data: ../data/goemotions/test.tsv
text: 1
label: 2
out: ../out/goemotions
