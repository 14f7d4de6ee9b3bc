"""A `--map` function that gives each Search-R1 question the arguments of verl's `search` tool."""


def with_tool(row):
    question, scorer = row["question"], f"searchR1_{row['data_source']}"
    arguments = {"ground_truth": row["reward_model"]["ground_truth"], "question": question, "data_source": scorer}
    info = {"question": question, "need_tools_kwargs": True, "tools_kwargs": {"search": {"create_kwargs": arguments}}}
    unchanged = {name: row[name] for name in ("ability", "reward_model", "metadata")}
    return unchanged | {"data_source": scorer, "prompt": question, "extra_info": info}
