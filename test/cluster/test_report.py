"""`starling report`, and the page that every run leaves."""

import json
import os
import re
from html.parser import HTMLParser

import pytest

PLANNED = """
run = { steps = 200, eval_every = 20 }
model.kind = "linear"
data = { kind = "regression", batch = 8 }
optimizer.lr = 0.001
network.timeout = "200ms"
node = [{ name = "hub", servers = 1 }, { name = "edge", count = 2, workers = 1 }]
fault = [{ kind = "crash", targets = ["worker-1"], at = "300ms", duration = "600ms" }]
"""
HOSTILE = "<img src=x onerror='a()'>&amp;\"{}"
TAGS = {
    *("html", "head", "meta", "title", "style", "body", "h1", "h2", "section", "div", "p", "b"),
    *("span", "table", "tr", "th", "td", "figure", "figcaption", "details", "summary"),
    *("svg", "g", "path", "line", "polyline", "rect", "circle", "text"),
}


class Element:
    def __init__(self, tag, attributes):
        self.tag = tag
        self.attributes = dict(attributes)
        self.children = []
        self.text = ""

    def all(self, tag=None, kind=None):
        found = []
        for child in self.children:
            classes = child.attributes.get("class", "").split()
            if tag in (None, child.tag) and kind in (None, *classes):
                found.append(child)
            found += child.all(tag, kind)
        return found

    def number(self, attribute):
        return float(self.attributes[attribute].removesuffix("%"))

    def scale(self, axis):
        """From a position to the value that a reader would take from the ticks."""
        first, *_, last = ((t.number(axis), float(t.text.split()[0])) for t in self.all(kind=axis))
        return lambda at: first[1] + (at - first[0]) * (last[1] - first[1]) / (last[0] - first[0])


class Page(HTMLParser):
    """Refuses a page that is not well formed, runs or fetches anything, or has broken numbers."""

    def __init__(self, file):
        super().__init__()
        self.root = Element("", [])
        self.open = [self.root]
        source = file.read_text(encoding="utf-8")
        self.feed(source)
        assert self.open == [self.root]
        assert len(source) < 1_000_000
        assert not re.search(r"://|url\(|@import|\b(nan|inf)\b", source)
        self.remarks = " ".join(remark.text for remark in self.root.all(kind="remark"))

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS
        assert not any(re.match("on|src|href", name) for name, _ in attributes)
        self.open[-1].children.append(element := Element(tag, attributes))
        if tag != "meta":
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        for element in self.open[3:]:
            element.text += data

    def table(self, index):
        rows = self.root.all("table")[index].all("tr")
        head, *body = ([cell.text for cell in row.children] for row in rows)
        return {row[0]: dict(zip(head[1:], row[1:], strict=True)) for row in body}

    def curves(self, title, against):
        """The x values and the y values of each run, on linear axes."""
        (chart,) = (f for f in self.root.all("figure") if title in f.text and against in f.text)
        x, y = chart.scale("x"), chart.scale("y")
        lines = [
            [point.split(",") for point in line.attributes["points"].split()]
            for line in chart.all("polyline")
        ]
        return [([x(float(a)) for a, _ in at], [y(float(b)) for _, b in at]) for at in lines]

    def lanes(self):
        return {lane.children[0].text: lane for lane in self.root.all(kind="lane")}

    def spans(self, actor, kind):
        """The start and the end of each such mark in the actor's lane, in one list."""
        seconds = self.root.all(kind="timeline")[0].scale("x")
        marks = self.lanes()[actor].all(kind=kind)
        return [seconds(m.number("x") + end * m.number("width")) for m in marks for end in (0, 1)]


def near(values):
    return pytest.approx(values, abs=max(values) / 300)


def point(step, seconds, **numbers):
    return {"step": step, "seconds": seconds, **numbers}


def event(seconds, kind, actor, text="", **fields):
    return point(0, seconds, event=kind, actor=actor, text=text, **fields)


def folder(lab, name, lines=(), summary=None, settings=None):
    path = lab.folder / name
    path.mkdir(parents=True)
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if summary is not None:
        (path / "summary.json").write_text(json.dumps(summary))
    if settings is not None:
        (path / "cluster.toml").write_text(settings)
    return path


def report(lab, *folders):
    return Page(lab.folder / lab.start("report", *folders).ends().stdout.strip())


def test_a_run_leaves_a_page_that_shows_its_metrics_and_its_fault(lab):
    summary = lab.train(lab.file(PLANNED), command="simulate")
    page = Page(lab.out / "report.html")
    assert page.table(0)["out"]["Steps"] == "200"
    assert page.table(1)["worker-1"]["Steps"] == str(summary["actors"]["worker-1"]["steps"])
    measured = [line for line in lab.metrics() if "test_loss" in line]
    losses = near([line["test_loss"] for line in measured])
    seconds = near([line["seconds"] for line in measured])
    kilobytes = near([(line["bytes_up"] + line["bytes_down"]) / 1000 for line in measured])
    assert page.curves("Test loss", "time (s)") == [(seconds, losses)]
    assert page.curves("Test loss", "(kB)") == [(kilobytes, losses)]
    assert "No chart of test_accuracy" in page.remarks
    assert [bar.text for bar in page.root.all(kind="bar")] == [
        f"τ = {tau}: {count}"
        for tau, count in enumerate(summary["staleness"]["histogram"])
        if count
    ]
    at = {line["event"]: line["seconds"] for line in lab.metrics() if "event" in line}
    assert page.spans("worker-1", "fault") == near([at["crash"], at["recovered"]])
    assert page.spans("worker-1", "lost") == near([at["lost"], at["joined"]])
    assert page.spans("worker-0", "fault") == []
    planned = [(line["fault"], line["duration"]) for line in lab.metrics() if "fault" in line]
    assert planned == [("crash", 0.6)] * 2

    lab.start("report", lab.out, "--out", lab.out / "model.safetensors").fails(2, "would be lost")
    lab.start("report", lab.out, "--out", "nowhere/x.html").fails(1, "make its folder")
    lab.start("report", lab.out, "--out", "again.html").ends()
    assert (lab.folder / "again.html").read_bytes() == (lab.out / "report.html").read_bytes()


def test_runs_are_compared_with_only_the_settings_that_differ(lab):
    settings = "[run]\nseed = 1\n[optimizer]\nlr = {0}\n[[node]]\n[[node]]\n[node.simulation]\n"
    for lr in (0.1, 0.2):
        lines = [point(1, 1, test_accuracy=lr), point(2, 2, test_accuracy=3 * lr)]
        folder(
            lab, f"{lr}/out", lines, {"test_accuracy": 0.5}, f"{settings}jitter = {lr}".format(lr)
        )
    page = report(lab, "0.1/out", "0.2/out")
    assert (lab.folder / "report.html").exists()
    assert page.table(0)["0.2/out"]["Test accuracy"] == "50 %"
    values = {"0.1/out": "0.1", "0.2/out": "0.2"}
    assert page.table(1) == {"optimizer.lr": values, "node.1.simulation.jitter": values}
    assert [y for _, y in page.curves("accuracy", "time")] == [near([10, 30]), near([20, 60])]


def test_a_loops_scores_take_their_bytes_from_the_measurements(lab):
    lines = [
        point(5, 1, actor="worker-0", test_loss=3),
        point(10, 2, actor="worker-0", test_loss=2),
        point(10, 2, bytes_up=100, bytes_down=100),
        point(20, 3, bytes_up=500, bytes_down=100, consensus_distance=0.5),
        point(20, 3, actor="worker-1", test_loss=1),
    ]
    page = report(lab, folder(lab, "loop", lines))
    assert page.curves("Test loss", "(B)") == [(near([100, 200, 600]), near([3, 2, 1]))]
    assert page.curves("Consensus", "time") == [(near([3]), near([0.5]))]


def test_lanes_show_overlapping_faults_pauses_and_takeovers(lab):
    lines = [
        event(0, "started", "server-0"),
        event(1, "slow", "worker-0", duration=4),
        event(1, "lost", "server-0", witness="worker-0"),
        event(2, "partition", "worker-0", duration=2),
        event(3, "paused", "server-0"),
        event(4, "recovered", "worker-0", fault="partition"),
        event(5, "recovered", "worker-0", fault="slow"),
        event(5, "resumed", "server-0"),
        event(6, "joined", "worker-1"),
        event(7, "crash", "server-0"),
        event(8, "lost", "server-0", witness="worker-0"),
        event(8, "took_over", "server-1"),
        point(9, 10),
    ]
    page = report(lab, folder(lab, "run", lines))
    assert page.spans("worker-0", "fault") == near([1, 5, 2, 4])
    assert page.spans("worker-1", "live") == near([6, 10])
    assert page.spans("server-0", "paused") == near([3, 5])
    assert page.spans("server-0", "fault") == near([7, 10])
    assert page.spans("server-0", "lost") == near([8, 10])
    assert len(page.lanes()["server-1"].all(kind="took_over")) == 1


def test_a_primary_is_lost_from_the_takeover_unless_it_has_left(lab):
    lines = [event(3, "took_over", "server-1", replaced="server-0"), point(9, 5)]
    assert report(lab, folder(lab, "died", lines)).spans("server-0", "lost") == near([3, 5])
    page = report(lab, folder(lab, "left", [event(2, "left", "server-0"), *lines]))
    assert page.spans("server-0", "left") == near([2, 5])


def test_a_fault_for_good_outlasts_one_of_its_kind_that_ends(lab):
    lines = [
        event(1, "slow", "worker-0"),
        event(2, "slow", "worker-0", duration=1),
        event(3, "recovered", "worker-0", fault="slow"),
        point(9, 5),
    ]
    assert report(lab, folder(lab, "run", lines)).spans("worker-0", "fault") == near([1, 5, 2, 3])


def test_events_with_only_a_text_still_make_a_timeline(lab):
    lines = [
        event(1, "slow", "worker-0", "has a planned fault: slow, for 3s"),
        event(2, "drop", "worker-0", "has a planned fault: drop, for 3s"),
        event(4, "recovered", "worker-0", "is past its planned fault: slow"),
        event(5, "recovered", "worker-0", "is past its planned fault: drop"),
        point(9, 6),
    ]
    assert report(lab, folder(lab, "run", lines)).spans("worker-0", "fault") == near([1, 4, 2, 5])


def test_settings_that_are_not_toml_are_named_and_left_out(lab):
    page = report(lab, folder(lab, "run", [point(1, 1)], settings=f"a = 1\nb = {HOSTILE}"))
    assert "its settings are left out: cluster.toml:2" in page.remarks


def test_a_resumed_run_shows_only_what_was_not_undone(lab):
    lines = [
        event(0, "started", "server-0"),
        event(0.5, "slow", "worker-0", "has a planned fault: slow"),
        point(10, 1, train_loss=4),
        point(20, 2, train_loss=9),
        event(2.5, "lost", "worker-0"),
        point(30, 3, train_loss=9),
        event(1, "joined", "worker-0"),
        event(1, "started", "server-0"),
        point(20, 1.5, train_loss=3),
        point(30, 2, train_loss=2),
    ]
    page = report(lab, folder(lab, "run", lines))
    assert page.curves("Training loss", "time") == [(near([1, 1.5, 2]), near([4, 3, 2]))]
    assert page.spans("worker-0", "lost") == []
    assert page.spans("worker-0", "fault") == near([0.5, 1])
    assert page.spans("server-0", "live") == near([0, 2])


def test_names_and_texts_stay_text(lab):
    lines = [event(1, kind, HOSTILE, HOSTILE) for kind in (HOSTILE, "crash", "lost")]
    summary = {"status": HOSTILE, "error": HOSTILE, "actors": {HOSTILE: {"state": HOSTILE}}}
    quoted = json.dumps(HOSTILE)
    lines.append(point(1, 2, test_loss=1))
    hostile = folder(lab, HOSTILE, lines, summary, f"[{quoted}]\nkey = {quoted}\n")
    assert HOSTILE in report(lab, hostile).root.all("h1")[0].text
    page = report(lab, hostile, folder(lab, os.fsdecode(b"caf\xe9"), settings="a = 1"))
    assert list(page.table(0)) == [HOSTILE, "caf\ufffd"]
    assert page.table(1)[f"{HOSTILE}.key"][HOSTILE] == quoted
    assert page.root.all(kind="error")[0].text == f"{HOSTILE}: {HOSTILE}"
    assert HOSTILE in page.root.all(kind="fault")[0].text


def test_a_run_still_going_is_read_despite_its_encoding_and_a_torn_line(lab):
    path = folder(lab, "run")
    (path / "metrics.jsonl").write_bytes(
        b'\xef\xbb\xbf{"step":1,"seconds":1,"test_loss":2}\r\n\r\n[1]\r\n{"test_loss":NaN}\r\n'
        b'{"seconds":1,"event":"lost","actor":"worker-0","text":"a\xff\xed\xa0\x80b"}\r\n'
        b'{"step":2,"seconds":2,"test_loss":1}\r\n{"step":3,"seconds":3,"test_l'
    )
    page = report(lab, path)
    assert page.table(0)["run"]["Status"] == "no summary yet"
    assert page.table(0)["run"]["Steps"] == "2"
    assert page.curves("Test loss", "time") == [(near([1, 2]), near([2, 1]))]
    assert "a\ufffd\ufffd\ufffd\ufffdb" in page.lanes()["worker-0"].text
    assert "not JSON objects: 2." in page.remarks


def test_a_run_that_failed_before_a_step_says_why_it_has_no_charts(lab):
    summary = {"status": "failed", "error": "no worker came", "steps": None, "staleness": None}
    page = report(lab, folder(lab, "run", summary=summary))
    assert page.table(0) == {"run": {"Status": "failed"}}
    assert page.root.all(kind="error")[0].text == "run: no worker came"
    assert page.root.all("svg") == []
    for missing in ("chart of test_loss", "timeline", "staleness histogram"):
        assert f"No {missing}:" in page.remarks


@pytest.mark.parametrize(
    "values",
    [[0, 0], [7], [-1.7e308, 1.7e308], [5e-324, 1.7e308], [0, 5e-324], [1, None, "2", [3], {}]],
    ids=str,
)
def test_awkward_numbers_stay_within_the_picture(lab, values):
    keys = ("step", "seconds", "bytes_up", "test_loss", "test_accuracy")
    lines = [dict.fromkeys(keys, value) for value in values]
    lines += [point(1, 1, train_loss=value) for value in values]
    lines += [event(value, "lost", value) for value in values]
    summary = dict.fromkeys(keys, values[-1]) | {
        "staleness": {"histogram": values},
        "actors": values,
    }
    lines = report(lab, folder(lab, "run", lines, summary)).root.all("polyline")
    assert lines
    for line in lines:
        for x, y in (pair.split(",") for pair in line.attributes["points"].split()):
            assert 0 <= float(x) <= 360
            assert 0 <= float(y) <= 200


def test_a_large_run_is_thinned_but_keeps_its_peak_and_its_troubled_actor(lab):
    lines = [point(step, step / 100, test_loss=9 if step == 777 else 1) for step in range(30_000)]
    lines += [event(300, "skipped", "server-0", "<" * 200)] * 2000
    lines += [event(300, "crash", "worker-65000")]
    actors = {f"worker-{rank}": {"state": "finished"} for rank in range(65_535)}
    summary = {"actors": actors, "staleness": {"histogram": [1] * 10_000}}
    page = report(lab, folder(lab, "run", lines, summary))
    ((seconds, losses),) = page.curves("Test loss", "time")
    assert len(seconds) < 700
    assert [seconds[-1], max(losses)] == pytest.approx([300, 9], rel=0.01)
    assert list(page.lanes()) == ["server-0", *(f"worker-{n}" for n in (*range(62), 65000))]
    assert "65472 of 65536 actors are left out" in page.remarks
    assert f"{2000 - len(page.lanes()['server-0'].all('circle'))} later marks" in page.remarks
    assert sum(int(bar.text.split(": ")[1]) for bar in page.root.all(kind="bar")) == 10_000


def test_a_folder_without_a_run_or_with_a_broken_summary_is_refused(lab):
    (lab.folder / "empty").mkdir()
    lab.start("report", "empty").fails(2, "empty", "neither summary.json nor metrics.jsonl")
    lab.start("report", "nowhere").fails(2, "nowhere")
    (folder(lab, "torn") / "summary.json").write_text('{"status": "fini')
    lab.start("report", "torn").fails(2, "torn/summary.json", "JSON", "remove it")
    assert not list(lab.folder.rglob("*.html"))
