# bertline run examples/banking77-embedding.yaml
# Brings each message of Banking77 (Casanueva et al., CC BY 4.0) near the name of its intent.
task: embedding
data: ../data/banking77/train.csv
test_data: ../data/banking77/test.csv
text: [text, category]
epochs: 1
out: ../out/banking77-embedding
