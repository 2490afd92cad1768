# bertline run examples/bbc-news.yaml
# BBC articles in five topics (Greene and Cunningham), as in the Kaggle competition's training file.
data: ../data/bbc-news/BBC News Train.csv
text: Text
label: Category
out: ../out/bbc-news
