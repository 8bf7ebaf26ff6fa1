"""Two LangGraph nodes that answer each other, with each step saved before the next begins."""

import time
from typing import Any, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

from benchmarks.measures import Sample, content, gaps, require, sample


class State(TypedDict):
    """Only the last message, so that a checkpoint does not grow. Earlier ones are in history."""

    message: Any


def turns(url: str, seconds: float) -> Sample:
    moments: list[float] = []

    def answer(state: State) -> State:
        moments.append(time.perf_counter())
        return {"message": content(len(moments))}

    def going_to(other: str) -> Any:
        return lambda state: END if moments[-1] > moments[0] + seconds else other

    graph = StateGraph(State)
    for node, other in ("left", "right"), ("right", "left"):
        graph.add_node(node, answer)
        graph.add_conditional_edges(node, going_to(other))
    graph.add_edge(START, "left")
    config: Any = {"configurable": {"thread_id": "benchmark"}, "recursion_limit": 10**9}
    with SqliteSaver.from_conn_string(url) as saver:
        saver.conn.execute("PRAGMA synchronous = FULL")
        graph.compile(checkpointer=saver).invoke({"message": content(0)}, config, durability="sync")
        steps = sum(saved.metadata["step"] > 0 for saved in saver.list(config))
    require(steps, len(moments), "turns")
    return sample(len(moments) - 1, moments[-1] - moments[0], gaps(moments))
