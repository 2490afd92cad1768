# bertline run examples/mrpc.yaml
# MRPC (Dolan, Brockett and Quirk; non-commercial), in GLUE's train and dev files.
data: ../data/mrpc/train.tsv
test_data: ../data/mrpc/dev.tsv
text: ["#1 String", "#2 String"]
label: Quality
# GLUE reports the F1 of paraphrases, although they are the more frequent class.
positive_class: "1"
out: ../out/mrpc
