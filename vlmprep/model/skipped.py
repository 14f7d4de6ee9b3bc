"""The control tokens that NeMo Automodel never supervises, by family."""

_QWEN = "im_start im_end vision_start vision_end vision_pad image_pad video_pad"
_LLAMA = "begin_of_text end_of_text finetune_right_pad_id step_id start_header_id end_header_id eom_id eot_id"
_LLAMA += " python_tag image"
_LLAVA = "image pad"
_GEMMA = "image_soft_token"

SKIPPED_TOKENS = frozenset(
    [f"<|{name}|>" for name in f"{_QWEN} {_LLAMA}".split()] + [f"<{name}>" for name in f"{_LLAVA} {_GEMMA}".split()]
)
