# bertline run examples/malay-sentiment.yaml
# Malaya's sentiment file (Husein Zolkepli; mesolitica/malaya), with a checkpoint in Google's original format.
# The folder holds model.ckpt-N.index and its data, a config JSON and the vocabulary, as BERT-Bahasa does.
data: ../data/malaya/sentiment-data-v2.csv
encoder: ../encoders/bert-bahasa
out: ../out/malay-sentiment
