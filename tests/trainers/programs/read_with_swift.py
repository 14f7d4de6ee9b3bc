"""Runs in ms-swift's environment: loads the files that a recipe names, and encodes each row with the template."""

import json
import os
from pathlib import Path

from swift.arguments import SftArguments
from swift.dataset import load_dataset
from swift.model import get_processor
from swift.template import get_template


def read(words, model, family, template, mode="train", variables=()):
    os.environ.update(variables)
    flags = [word for word in words if word in ("--dataset", "--val_dataset")]
    assert all(flag[2:] in SftArguments.__dataclass_fields__ for flag in flags)
    encoder = get_template(get_processor(model, model_type=family), template_type=template, default_system="")
    encoder.set_mode(mode)
    rows, _ = load_dataset([word for word in words if word.endswith(".jsonl")], strict=True)
    for row in rows:
        encoded = encoder.encode(row)
        item = {"media": len(encoded.get("image_grid_thw", ())), "label": encoded.get("label")}
        for name in encoded:
            if name.endswith(("input_ids", "labels")):
                item[name] = encoder.tokenizer.decode([token for token in encoded[name] if token != -100])
        yield item


request = json.loads(Path("request.json").read_text())
Path("answer.json").write_text(json.dumps([list(read(**each)) for each in request]))
