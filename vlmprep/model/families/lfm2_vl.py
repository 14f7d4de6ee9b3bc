"""Counts LFM2-VL's image tokens."""

from typing import Any

from vlmprep.errors import RowError
from vlmprep.model.families.base import Family
from vlmprep.records import ImageCap, MediaKind, Reason

_LAYOUT_SETTINGS = (
    *("downsample_factor", "encoder_patch_size", "tile_size", "max_pixels_tolerance"),
    *("min_tiles", "max_tiles", "min_image_tokens", "max_image_tokens"),
)


def lay_out(images: Any, width: int, height: int) -> dict[str, Any]:
    """Return what the image processor `images` says of such an image: its grid, and the size of its overview."""
    settings = {name: getattr(images, name) for name in _LAYOUT_SETTINGS}
    if not images.do_image_splitting:
        settings |= {"min_tiles": 1, "max_tiles": 1}
    _, rows, columns, *overview = images._get_split_layout(height, width, **settings)
    return {"image_rows": rows, "image_cols": columns, "image_sizes": overview}


class Lfm2Vl(Family):
    """LFM2-VL, which takes a small image whole, and turns a large one into a grid of tiles and an overview."""

    model_type = "lfm2_vl"

    def image_text(self, width: int, height: int) -> str | None:
        layout = lay_out(self.processor.image_processor, width, height)
        marks = self.processor.use_image_special_tokens
        batch = {key: [value] for key, value in layout.items()}
        return str(self.processor.replace_image_token(batch, 0, use_image_special_tokens=marks))

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        images = self.processor.image_processor
        rows, columns, (height, width) = lay_out(images, width, height).values()
        return (columns * images.tile_size, rows * images.tile_size) if rows * columns > 1 else (width, height)

    def check_expansion(self, kind: MediaKind, text: str) -> None:
        """Refuse an overview with more patches than the processor pads to, as it can share a batch with no other."""
        images = self.processor.image_processor
        most = images.max_num_patches // images.downsample_factor**2
        has_marks = getattr(self.processor, "use_image_special_tokens", True)  # Older releases always write them.
        if has_marks and self.processor.image_token * (most + 1) in text:
            raise RowError(Reason.BAD_MEDIA, "the image is too thin for LFM2-VL; pad it or cut it up")

    def image_caps(self) -> list[ImageCap]:
        images = self.processor.image_processor
        return [ImageCap(["do_image_splitting=false"], images.max_image_tokens + 2)] * bool(images.do_image_splitting)
