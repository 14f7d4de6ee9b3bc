"""Lists a command's flags in groups, with the everyday ones first."""

from typing import Any

from typer.core import TyperCommand

_EVERYDAY = "Everyday options"
_OTHER = "Other options"  # It takes each flag that no group names.

# For each group: its flags, by the names of their parameters. A command shows those that it has, in this order.
_BUILDING = {
    _EVERYDAY: "out model max_length target column val_size limit dry_run config overwrite",
    "Shaping rows": "prompt_template response_template system map where keep",
    "Choosing and mixing rows": "dedup exclude val_by total_tokens proportion_of seed max_rejected",
    "Images, video and boxes": (
        "media_root resize processor_arg image_format media fetch_media sample_fps boxes box_frame box_style"
    ),
    "Templates and labels": "train_on chat_template template_arg stop_token mask_token allow_token add_token",
    "Length and packing": "too_long max_prompt_length share_prefix pack max_images_per_pack packs_multiple_of",
    "For --target verl-rl": "data_source ability instruction ground_truth",
    "Finding and reading files": (
        "split as_split subset revision dataset_info format encoding delimiter quoting sheet json_key text_rows"
    ),
    "Output and workers": "hdfs_dir shard_size min_shards workers ray work_dir",
    "Guards against outsized input": "max_row_size max_nesting max_media_size max_pixels",
}
_GROUPS = {
    "inspect": {_EVERYDAY: "row id grep html verify", "Choosing samples": "split ignore_case limit seed"},
    "check": {_EVERYDAY: "attention weights"},
    "copy": {_EVERYDAY: "overwrite"},
    "prepare-geometry3k": {_EVERYDAY: "target mode local_dir train_data_size val_data_size"},
}


class GroupedCommand(TyperCommand):
    """A command whose help has a section for each group of flags. Typer's own panels would import rich."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        params = {param.name: param for param in self.get_params(ctx)}
        arguments = [name for name, param in params.items() if param.param_type_name == "argument"]
        groups = {title: names.split() for title, names in _GROUPS.get(self.name or "", _BUILDING).items()}
        for title, names in {"Arguments": arguments, **groups, _OTHER: list(params)}.items():
            records = [params.pop(name).get_help_record(ctx) for name in names if name in params]
            if records := list(filter(None, records)):
                with formatter.section(title):
                    formatter.write_dl(records)
