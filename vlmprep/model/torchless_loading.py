"""Loads a processor in a process that has left torch out, which saves each worker seconds and hundreds of megabytes.

Most processors need torch only for their video component, which is left out. Those of Mistral 3 and LFM2-VL also
import it at the top of a module whose arithmetic does not use it, so a stand-in takes its place during the import.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import Mock

from vlmprep.model.families import FAMILIES
from vlmprep.model.families.lfm2_vl import lay_out

_VIDEO_WORDS = ("video", "frame", "fps", "duration", "initial_shift")  # A setting with one of these is for video.
_TORCH_MODULES = ("torch", "torchvision", "torchvision.transforms", "torchvision.transforms.v2")
# The file of transformers, and the function in it, without which each of these processors is loaded with torch.
_RELIED_ON = {
    "Gemma4UnifiedProcessor": ("gemma4_unified/image_processing_pil_gemma4_unified.py", "_preprocess"),
    "Lfm2VlProcessor": ("lfm2_vl/image_processing_lfm2_vl.py", "_get_split_layout"),
    "PixtralProcessor": ("pixtral/image_processing_pil_pixtral.py", "get_resize_output_image_size"),
}


def loads_without_torch(class_name: str | None, processor_args: dict[str, Any]) -> bool:
    """Tell whether such a processor can do without torch. The answer must come before transformers is imported."""
    if class_name not in FAMILIES or any(word in key for key in processor_args for word in _VIDEO_WORDS):
        return False
    if class_name not in _RELIED_ON or not (package := find_spec("transformers")):
        return True
    file, function = _RELIED_ON[class_name]
    path = Path(str(package.origin)).parent / "models" / file
    return path.is_file() and f"def {function}(".encode() in path.read_bytes()


def load_without_torch(class_name: str, name: str, options: dict[str, Any]) -> Any:
    """Load a model's processor. One that has lost its video component has the attribute `lacks_video`."""
    import transformers

    if class_name == "PixtralProcessor":
        cls = _import_with_stand_ins("pixtral.processing_pixtral").PixtralProcessor
        # It would ask for torch tensors on every call.
        subclass: Any = type(class_name, (cls,), {"text_kwargs": {}, "images_kwargs": {}})
        return subclass.from_pretrained(name, **options)
    cls = getattr(transformers, class_name)
    if class_name == "Lfm2VlProcessor":
        return cls.from_pretrained(name, image_processor=_lfm2_image_processor(name, options), **options)
    if "video_processor" not in cls.get_attributes():
        return cls.from_pretrained(name, **options)
    return _without_video(cls).from_pretrained(name, video_processor=None, **options)


def _without_video(cls: Any) -> Any:
    """Return a subclass of a processor that neither loads nor checks its video component."""
    from transformers import ProcessorMixin

    parts = cls.get_attributes()
    kept = [part for part in parts if part != "video_processor"]

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        named = dict(zip(parts, args, strict=False)) | kwargs
        named.pop("video_processor", None)
        ProcessorMixin.__init__(self, **named)

    # This stands between the processor and transformers' base class, to which the processor hands its components.
    base = type("WithoutVideo", (ProcessorMixin,), {"__init__": init})
    return type(cls.__name__, (cls, base), {"get_attributes": classmethod(lambda _: kept), "lacks_video": True})


def _import_with_stand_ins(name: str) -> ModuleType:
    absent = [module for module in _TORCH_MODULES if module not in sys.modules]
    sys.modules.update({module: Mock() for module in absent})
    try:
        return import_module(f"transformers.models.{name}")
    finally:
        for module in absent:
            del sys.modules[module]


def _lfm2_image_processor(name: str, options: dict[str, Any]) -> Any:
    """Load LFM2-VL's image processor, which has no version for Pillow, as one that gives layouts and no pixels."""
    from transformers.image_utils import make_flat_list_of_images

    def preprocess(self: Any, images: Any, **_: Any) -> dict[str, Any]:
        layouts = [lay_out(self, *image.size) for image in make_flat_list_of_images(images)]
        return {key: [layout[key] for layout in layouts] for key in layouts[0]}

    cls = _import_with_stand_ins("lfm2_vl.image_processing_lfm2_vl").Lfm2VlImageProcessor
    subclass: Any = type(cls.__name__, (cls,), {"preprocess": preprocess})
    return subclass.from_pretrained(name, local_files_only=True, revision=options.get("revision", "main"))
