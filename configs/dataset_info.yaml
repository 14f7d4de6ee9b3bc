# Datasets by their names in LLaMA-Factory's dataset_info.json. From the repository's root:
#   vlmprep convert -c configs/dataset_info.yaml
dataset_info: configs/data/llamafactory/dataset_info.json
sources: [angles, shapes]
out: out/dataset_info
