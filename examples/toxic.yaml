# bertline run examples/toxic.yaml
# A sample of Jigsaw's toxic comments, from the repository kaushaltrivedi/fast-bert.
# Its six columns of 0 and 1 need no naming.
task: multilabel
data: ../data/jigsaw-toxic/train_sample.csv
test_data: ../data/jigsaw-toxic/val_sample.csv
max_length: 128
out: ../out/toxic
