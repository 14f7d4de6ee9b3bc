# A mix of three sources, each tokenized on its own. From the project's folder:
#   make -f configs/Makefile
# After a change to one source, only that one is tokenized again. After a change to pack.yaml, none is.
TOKENIZE = vlmprep tokenize --overwrite -m HuggingFaceTB/SmolVLM-256M-Instruct --processor-arg do_image_splitting=false
TOKENS = out/tokens

out/packed/manifest.json: configs/pack.yaml $(patsubst %,$(TOKENS)/%/manifest.json,geometry support shapes)
	vlmprep pack --overwrite -c configs/pack.yaml -o $(@D)

$(TOKENS)/geometry/manifest.json:
	$(TOKENIZE) demo --limit 40 --val-size 4 -o $(@D)

$(TOKENS)/support/manifest.json: configs/data/support.csv
	$(TOKENIZE) $< --column prompt=Ticket --column response=Reply -o $(@D)

$(TOKENS)/shapes/manifest.json: $(wildcard configs/data/llamafactory/*.json configs/data/llamafactory/images/*)
	$(TOKENIZE) shapes --dataset-info configs/data/llamafactory -o $(@D)
