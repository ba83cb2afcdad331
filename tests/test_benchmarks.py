"""The benchmark counts only right answers, and the manual shows the figures that it recorded."""

import pytest

from benchmarks import record, report
from benchmarks.answers import BenchmarkError, check_question, check_text, check_tools, result_of, tool_names
from tests.support.needs import ROOT


def text(value):
    return {"content": [{"type": "text", "text": value}]}


@pytest.mark.parametrize("wrong", [text("4"), text("33"), {**text("3"), "isError": True}, {"inputRequests": {}}])
def test_only_the_exact_text_counts(wrong):
    check_text(text("3"), "3")
    with pytest.raises(BenchmarkError):
        check_text(wrong, "3")


@pytest.mark.parametrize("wrong", [{"id": 2, "result": text("3")}, {"id": 1, "error": {"code": -32603}}])
def test_only_this_requests_result_counts(wrong):
    assert result_of({"id": 1, "result": text("3")}, 1) == text("3")
    with pytest.raises(BenchmarkError):
        result_of(wrong, 1)


def test_a_call_that_never_asks_does_not_count():
    check_question({"method": "elicitation/create", "params": {"requestedSchema": {"properties": {"b": {}}}}})
    with pytest.raises(BenchmarkError):
        check_question({"id": 1, "result": text("3")})


def test_only_the_whole_list_counts():
    names = tool_names(198, "add", "ask")
    tools = [{"name": name, "inputSchema": {"properties": {"a": {}}}} for name in names]
    check_tools({"tools": tools}, names)
    for wrong in (tools[:100], [{"name": name} for name in names]):
        with pytest.raises(BenchmarkError):
            check_tools({"tools": wrong}, names)


def test_the_manual_shows_the_recorded_figures():
    lines = record.recorded()
    assert report.headline(lines) in (ROOT / "README.md").read_text("utf-8")
    assert report.tables(lines) in (ROOT / "docs" / "performance.md").read_text("utf-8")
