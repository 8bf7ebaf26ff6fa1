import asyncio
import subprocess
import sys
from collections import Counter

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from starlette.responses import Response

from blackboard import (
    Accept,
    Agent,
    AgentFailedError,
    Host,
    InMemoryStore,
    Keys,
    Level,
    Premise,
    Reject,
    Rules,
    SqliteStore,
    Write,
    attach_model,
    create_model,
    follow,
)
from blackboard.http import BoardClient, HttpNotifier, create_app
from tests.http.serving import serving

REGIONS = [Level("questions"), Level("answers")]


class Recording:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.reader = InMemoryMetricReader()
        self.tracing = TracerProvider(shutdown_on_exit=False)
        self.tracing.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.metering = MeterProvider([self.reader], shutdown_on_exit=False)
        self.span = self.tracing.get_tracer("test").start_as_current_span

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def commit_of(self, sequence):
        return next(
            span
            for span in self.named("blackboard.commit")
            if span.attributes.get("blackboard.last_sequence", 0) >= sequence
        )

    def points(self, name):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return next(metric.data.data_points for metric in scope.metrics if metric.name == name)


@pytest.fixture
def recording(monkeypatch):
    made = Recording()
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: made.tracing)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: made.metering)
    return made


def linked(span):
    return [link.context.span_id for link in span.links]


def id_of(span):
    return span.get_span_context().span_id


async def answer(board, note):
    return [Write("answers", change.content) for change in await board.changes(note)]


ANSWERER = Agent("answerer", run=answer, subscribes_to=["questions"])


def board(**options):
    return create_model(
        **{"board_id": "b", "store": InMemoryStore(), "regions": REGIONS, **options}
    )


async def test_a_request_links_to_its_commit_its_turn_and_that_turns_commit(recording):
    async with board(agents=[ANSWERER]) as model:
        with recording.span("request") as request:
            written = await model.control.write("questions", 1, writer="user")
        await model.control.drain()
        [answered] = model.reader.read_level("answers")
    [turn] = recording.named("blackboard.turn")
    assert linked(recording.commit_of(written.sequence)) == linked(turn) == [id_of(request)]
    assert linked(recording.commit_of(answered.sequence)) == [id_of(turn)]
    assert (turn.parent, turn.attributes["blackboard.agent"]) == (None, "answerer")


async def test_a_turn_in_another_process_links_to_the_commit_of_an_untraced_write(
    recording, tmp_path
):
    path = tmp_path / "b.sqlite3"
    async with board(store=SqliteStore(path)) as model:
        written = await model.control.write("questions", 1, writer="user")
    async with attach_model(board_id="b", store=SqliteStore(path), agents=[ANSWERER]) as model:
        await model.control.drain()
    [turn] = recording.named("blackboard.turn")
    assert linked(turn) == [id_of(recording.commit_of(written.sequence))]


async def test_links_cross_http_in_both_directions(recording):
    rules = Rules(REGIONS, goal=lambda reader: reader.count("answers"))
    async with Host(InMemoryStore(), rules=rules) as host, serving(create_app(host)) as url:
        model = await host.create("b")
        async with BoardClient(url, "b", "user") as user, BoardClient(url, "b", "far") as far:
            with recording.span("request") as request:
                await user.write("questions", 1)
            await far.serve(answer, subscribes_to=["questions"])
        [answered] = model.reader.read_level("answers")
    [turn] = recording.named("blackboard.turn")
    assert linked(turn) == [id_of(request)]
    assert linked(recording.commit_of(answered.sequence)) == [id_of(turn)]


async def test_a_pushed_notification_carries_its_span(recording):
    heard = asyncio.Queue()

    async def receiver(scope, receive, send):
        if scope["type"] == "http":
            heard.put_nowait(dict(scope["headers"])[b"traceparent"].decode())
            await Response(status_code=204)(scope, receive, send)

    async with serving(receiver) as url:
        agent = Agent("far", address=url, subscribes_to=["questions"])
        async with board(agents=[agent], reach=HttpNotifier()) as model:
            with recording.span("request") as request:
                await model.control.write("questions", 1, writer="user")
            header = await heard.get()
    [push] = recording.named("blackboard.notify")
    assert (int(header.split("-")[2], 16), linked(push)) == (id_of(push), [id_of(request)])


async def test_metrics_count_what_happened(recording, clock):
    async with board(
        regions=[Level("questions", batch_window=7), Level("answers"), Premise("p")],
        premises={"p": 0},
        agents=[ANSWERER],
        admission_rule=lambda proposed, _: Reject("no") if proposed.writer == "bad" else Accept(),
        clock=clock,
    ) as model:
        write = model.control.write
        await asyncio.gather(*(write("questions", n, writer="user") for n in range(10)))
        await write("questions", 1, writer="bad")
        await model.control.as_agent("bad").check([Write("questions", 1)])
        await model.control.set_premise("p", 1, 5, writer="user")
        await clock.advance(7)
    writes = {
        p.attributes["blackboard.region"]: p.value for p in recording.points("blackboard.writes")
    }
    [refusals] = recording.points("blackboard.refusals")
    [sizes] = recording.points("blackboard.commit.batch_size")
    [durations] = recording.points("blackboard.commit.duration")
    assert writes == {"questions": 10, "answers": 10}
    assert (refusals.value, refusals.attributes) == (1, {"blackboard.cause": "admission"})
    assert [point.value for point in recording.points("blackboard.conflicts")] == [1]
    assert (sizes.count, sizes.max, durations.count) == (4, 11, 4)
    assert [point.sum for point in recording.points("blackboard.agent.lag")] == [7]


async def test_no_content_key_reason_or_error_message_is_exported(recording, clock):
    async def leaky(board, note):
        raise ValueError(f"cannot digest {await board.changes(note)}")

    async with board(
        regions=[*REGIONS, Keys("memory")],
        agents=[Agent("leaky", run=leaky, subscribes_to=["questions"], retries=0)],
        admission_rule=lambda p, _: Reject(str(p)) if p.writer == "bad" else Accept(),
        clock=clock,
    ) as model:
        await model.control.as_agent("user").keys("memory").put("SECRET key", "SECRET value")
        await model.control.write("questions", "SECRET refused", writer="bad")
        await model.control.write("questions", "SECRET", writer="user", idempotency_key="SECRET")
        with pytest.raises(AgentFailedError, match="SECRET"):
            await model.control.drain()
    [turn] = recording.named("blackboard.turn")
    assert (turn.status.status_code, turn.attributes["error.type"]) == (
        StatusCode.ERROR,
        "ValueError",
    )
    exported = [span.to_json() for span in recording.exporter.get_finished_spans()]
    assert "SECRET" not in "".join(exported) + recording.reader.get_metrics_data().to_json()


async def test_with_no_provider_the_log_holds_no_trace():
    store = InMemoryStore()
    async with board(store=store, agents=[ANSWERER]) as model:
        await model.control.write("questions", 1, writer="user")
        await model.control.settle()
    events = [event async for event in follow(store, "b", until_closed=True)]
    assert Counter(getattr(event, "trace", "none kept") for event in events)[None] == 2


def test_an_application_that_does_not_use_opentelemetry_never_loads_it():
    program = """
import asyncio, sys, blackboard as b
async def main():
    async with b.create_model(board_id="b", store=b.InMemoryStore(), regions=[b.Level("l")]) as m:
        await m.control.write("l", 1, writer="w")
asyncio.run(main())
print([name for name in sys.modules if "opentelemetry" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


async def test_the_logger_is_silent_about_what_a_caller_is_told(caplog):
    caplog.set_level("DEBUG", "blackboard")
    async with board(
        admission_rule=lambda proposed, _: Reject("no") if proposed.content else 1 / 0
    ) as model:
        assert not await model.control.write("questions", 1, writer="user")
        with pytest.raises(ZeroDivisionError):
            await model.control.write("questions", 0, writer="user")
        await model.control.abort("enough")
    assert caplog.records == []
