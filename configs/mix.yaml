# Two sources in one packed dataset. From the project's folder:
#   vlmprep prepare -c configs/mix.yaml
out: out/mix
model: HuggingFaceTB/SmolVLM-256M-Instruct
max_length: 2048
processor_arg: {do_image_splitting: false}
dedup: normalized
val_size: 8

sources:
  - path: demo
    name: geometry
    limit: 100
    system: Work the problem out from the diagram.
  - path: configs/data/support.csv
    name: support
    weight: 3  # A small source, used three times.
    column: {response: Reply}
    prompt_template: "[{Topic}] {Ticket}"
