"""Runs in Energon's environment: iterates what a recipe calls `samples`."""

import json
from pathlib import Path

exec(json.loads(Path("request.json").read_text()), scope := {})
answer = [
    {
        "id": sample["id"],
        "turns": sample["turns"],
        "sizes": [image.size for image in sample["images"]],
        "sounds": [clip.get_audio().audio_clips[0].shape[-1] for clip in sample["audios"]],
        "frames": [len(clip.get_video().video_clips[0]) for clip in sample["videos"]],
    }
    for sample in scope["samples"]
]
Path("answer.json").write_text(json.dumps(answer))
