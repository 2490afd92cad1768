# bertline run examples/stsb.yaml
# The STS benchmark (Cer et al.). Its files have no header.
task: regression
data: ../data/stsb/sts-train.csv
test_data: ../data/stsb/sts-dev.csv
text: [6, 7]
label: 5
out: ../out/stsb
