"""A `--map` function that gives each Geometry3K problem the arguments of verl's `calc_geo3k_reward` tool."""


def with_tool(row):
    tools = {"calc_geo3k_reward": {"create_kwargs": {"ground_truth": row["answer"]}}}
    info = {"answer": row["answer"], "question": row["problem"], "need_tools_kwargs": True, "tools_kwargs": tools}
    return row | {"data_source": "hiyouga/geometry3k", "extra_info": info}
