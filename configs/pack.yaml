# The mix that configs/Makefile packs.
max_length: 1024
packs_multiple_of: 4

dataset:
  - {path: out/tokens/geometry, name: geometry}
  - {path: out/tokens/support, name: support, weight: 3}
  - {path: out/tokens/shapes, name: shapes, weight: 2}
