# bertline run examples/wnut17.yaml
# WNUT-17 (Derczynski et al., CC BY 4.0) is in the repository leondz/emerging_entities_17.
task: tagging
data: ../data/wnut17/wnut17train.conll
test_data: ../data/wnut17/emerging.dev.conll
out: ../out/wnut17
