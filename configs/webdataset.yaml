# WebDataset shards of audio-visual samples: KEY.img, KEY.json and KEY.synthesized_N.wav.flac.
# From the repository's root, with the `audio` extra installed:
#   vlmprep convert -c configs/webdataset.yaml
sources:
  - path: configs/data/shards/shapes-{000..001}.tar
    name: shapes
out: out/webdataset
