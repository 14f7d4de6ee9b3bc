"""Settings that choose and shape what is written."""

from typing import Literal

from vlmprep.config.fields import Group, setting


class ConvertTargetSettings(Group):
    target: Literal["chat"] = setting("chat", "The layout to write.")


class PrepareTargetSettings(Group):
    target: Literal["parquet"] = setting("parquet", "The layout to write.")
