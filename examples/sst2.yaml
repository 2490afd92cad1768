# bertline run examples/sst2.yaml
# SST-2's whole sentences (Socher et al.), from the repository clairett/pytorch-sentiment-classification.
data: ../data/sst2/train.tsv
validation_data: ../data/sst2/dev.tsv
test_data: ../data/sst2/test.tsv
text: 1
label: 2
out: ../out/sst2
