# bertline run examples/rotten-tomatoes.yaml
# Rotten Tomatoes (Pang and Lee; Socher et al.) labels every phrase of a sentence; this keeps whole sentences.
data: ../data/rotten-tomatoes/train.tsv.zip
text: Phrase
label: Sentiment
group: SentenceId
longest_of_group: true
encoder: google-bert/bert-base-cased
freeze_encoder: true
pooling: max
hidden_layers: [128]
epochs: 140
patience: 140
out: ../out/rotten-tomatoes
