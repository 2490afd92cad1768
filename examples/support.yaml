# bertline run examples/support.yaml
# The messages are model-written and model-labelled. Paths start from this file's folder.
data: support_messages.csv
text: message
label: topic
out: ../out/support
