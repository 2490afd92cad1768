# bertline run examples/banking77.yaml
# Banking77 (Casanueva et al., CC BY 4.0) is in the repository PolyAI-LDN/task-specific-datasets.
data: ../data/banking77/train.csv
test_data: ../data/banking77/test.csv
text: text
label: category
out: ../out/banking77
