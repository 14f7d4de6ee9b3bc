"""Settings that choose and shape what is written."""

from typing import Any, Literal

from pydantic import ValidationInfo, field_validator

from vlmprep.config.fields import Group, setting


class ConvertTargetSettings(Group):
    target: Literal["chat", "verl-rl", "verl-sft", "trl", "webdataset"] = setting("chat", "The layout to write.")
    data_source: str | None = setting(
        None, "verl-rl: the name by which verl picks its scorer. Else each row's source.", metavar="NAME", min_length=1
    )
    ability: str | None = setting(None, "verl-rl: the task's kind, such as math. Else general.", metavar="NAME")
    instruction: str | None = setting(None, "verl-rl: text to put after each question.", metavar="TEXT")

    @field_validator("data_source", "ability", "instruction")
    @classmethod
    def _only_for_verl_rl(cls, value: Any, info: ValidationInfo) -> Any:
        if value is not None and info.data.get("target", "verl-rl") != "verl-rl":
            raise ValueError("only --target verl-rl takes it")
        return value


class PrepareTargetSettings(Group):
    target: Literal["parquet", "llamafactory"] = setting("parquet", "The layout to write.")
