import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from plotly.graph_objects import Figure

import truestep as ts
from support.command import refusal, truestep
from support.logged_runs import BAD_STEP, Crash, CrashAt, loader, make_trainer, read_rows
from support.picture_folders import TINY, write_splits
from support.tiny import Calls
from truestep.cli.terminal import say_scores
from truestep.recipes.common.findings import Confusion, Findings, Table
from truestep.recipes.runner.mirrored import open_run
from truestep.recipes.runner.run_folder import RunFolder
from truestep.report import live, write_report
from truestep.report.page import is_final

MARKUP = "<b id='injected'>x</b><img src=x onerror='document.title=1'>&amp;"


def train(folder, epochs=2, extra=(), eval_sets=("val",), **options):
    callbacks = [ts.JsonLinesLog(folder / "metrics.jsonl"), ts.Checkpoint(folder / "checkpoints")]
    eval_data = {name: loader() for name in eval_sets}
    trainer = make_trainer(**options)
    trainer.train(epochs, loader(bad=True), eval_data=eval_data, callbacks=[*callbacks, *extra])
    return folder


def charts(page):
    """Each chart's traces by name, and its layout, under its title."""
    pattern = r'<h2>([^<]*)<small>[^<]*</small></h2>\s*<div class="chart" data-figure="([^"]*)"'
    found = {}
    for title, text in re.findall(pattern, page.read_text(encoding="utf-8")):
        figure = json.loads(html.unescape(text))
        Figure(figure)  # It raises for an option or a value that Plotly doesn't know.
        traces = {("band" if "fill" in one else one["name"]): one for one in figure["data"]}
        found[html.unescape(title)] = traces | {"layout": figure["layout"]}
    return found


def numbers(encoded):
    return np.frombuffer(base64.b64decode(encoded["bdata"]), encoded["dtype"]).tolist()


def section(page, name):
    markup = re.search(rf'id="{name}".*?</section>', page.read_text(encoding="utf-8"), re.S)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "first"
    train(folder, epochs=1)
    train(folder, epochs=2, max_consecutive_skips=7)
    (folder / "config.yaml").write_text("lr: 0.1\nmodel: linear\naugment: {flip: true}\n")
    (folder / "summary.json").write_text('{"step": 12, "eval": {"bleu": 31.5}}')
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "first")


def rewrite_steps(run, change, more_rows=()):
    rows = read_rows(run / "metrics.jsonl")
    rows = [row | change(row) if row["event"] == "step" else row for row in rows]
    (run / "metrics.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in [*rows, *more_rows]))


def test_spikes_are_marked_and_bad_steps_listed_with_their_samples(run):
    names = [MARKUP, *"bcdef"]
    changes = {
        8: {"grad_norm": 500.0, "skipped": True, "spike": True},
        11: {"grad_norm": 300.0},
    }
    changes[8] |= {"sample_indices": list(range(6)), "sample_names": names}
    rewrite_steps(run, lambda row: changes.get(row["step"], {}))
    page = write_report([run])

    norm = charts(page)["Gradient norm"]
    for outcome, expected in {"skipped": [[8], [500]], "applied": [[11], [300]]}.items():
        assert [numbers(norm[f"first spikes, {outcome}"][axis]) for axis in "xy"] == expected
    listed = section(page, "bad-steps-0")
    assert f"{BAD_STEP} skipped, as it was not finite" in listed
    assert re.search(
        rf"8 skipped as a spike \S+ 500 \S+ {re.escape(MARKUP)}, b, c, d and 2 more", listed
    )
    assert "11 applied, though a spike" in listed


def test_terms_and_values_get_charts_and_lists_are_left_out(run):
    scores = {"box": 0.25, "confusion": [[1, 2], [3, 4]], "curve": [0.5, None]}
    rows = [{"event": "value", "step": step, "name": "fid", "value": 9 / step} for step in (3, 9)]
    rows.append({"event": "eval", "step": 12, "eval": scores})
    box = {1: 0.5, 2: None, 5: 0.125}
    rewrite_steps(
        run, lambda r: {"terms": {"box": box[r["step"]]}} if r["step"] in box else {}, rows
    )
    drawn = charts(write_report([run]))
    assert [numbers(drawn["box"]["first"][axis]) for axis in "xy"] == [[1, 5], [0.5, 0.125]]
    assert numbers(drawn["box"]["first eval"]["y"]) == [0.25]
    assert [numbers(drawn["fid"]["first"][axis]) for axis in "xy"] == [[3, 9], [3, 1]]
    assert not {"confusion", "curve"} & drawn.keys()


def test_scores_that_are_lists_are_printed_briefly(capsys):
    say_scores({"curve": [0.5, None], "confusion": [[1, 2, 3], [4, 5, 6]], "empty": []})
    assert capsys.readouterr().out.split("\n")[:2] == [
        "  curve      [0.5000, None]",
        "  confusion  2 x 3 values (truestep eval RUN --json has them)",
    ]


def test_the_latest_images_are_embedded_if_they_are_pngs_inside_the_run(run):
    for step in range(1, 7):
        Image.new("L", (4, 4), step).save(run / f"{step}.png")
    Image.new("L", (4, 4), 99).save(run.parent / "outside.png")
    Image.new("L", (4, 4), 99).save(run / "jpeg.png", "JPEG")
    (run / "link.png").symlink_to(run.parent / "outside.png")
    logged = [("samples", step, f"{step}.png") for step in range(1, 7)]
    bad = ["../outside.png", str(run.parent / "outside.png"), "link.png", "jpeg.png", "gone.png"]
    logged += [(path, 1, path) for path in bad]
    rows = [{"event": "image", "name": n, "step": s, "path": p} for n, s, p in logged]
    rewrite_steps(run, lambda _: {}, rows)
    with pytest.warns(UserWarning, match="left out of the report") as warned:
        page = write_report([run]).read_text(encoding="utf-8")
    embedded = re.findall(r'<img alt="" [^>]*base64,([^"]*)"', page)
    greys = [Image.open(io.BytesIO(base64.b64decode(png))).getpixel((0, 0))[0] for png in embedded]
    assert (greys, len(warned)) == ([3, 4, 5, 6], len(bad))


def test_charts_that_say_nothing_are_dropped(run):
    rewrite_steps(run, lambda _: {"skipped": False, "data_seconds": 0})
    assert list(charts(write_report([run]))) == [
        "Loss",
        "acc",
        "bleu",
        "Gradient norm",
        "Throughput",
    ]
    rewrite_steps(run, lambda row: {"lr": 1 / row["step"], "loss_scale": row["step"]})
    assert {"Learning rate", "Loss scale"} <= charts(write_report([run])).keys()


def test_items_mfu_and_memory_are_shown_for_the_steps_that_have_them(run):
    def measured(row):
        late = {"items": 100, "mfu": 0.25, "peak_memory_bytes": 2e8 * row["step"]}
        return {"seconds": 0.5} | (late if row["step"] > 6 else dict.fromkeys(late))

    rewrite_steps(run, measured)
    page = write_report([run])
    assert re.search(r"16 200 25.0% \S+ 2.4 GB", section(page, "overview"))
    titles = ("Items a second", "MFU")
    assert [numbers(charts(page)[t]["first"]["y"])[-1] for t in titles] == [200, 0.25]


def test_the_runs_of_a_folder_are_named_by_what_differs(run, tmp_path):
    for name, lr in (("second", 0.2), ("third", 0.3), ("repeat", 0.3)):
        config = shutil.copytree(run, tmp_path / name) / "config.yaml"
        config.write_text(config.read_text().replace("0.1", str(lr)))
    truestep("report", tmp_path)
    names = {"lr=0.1", "lr=0.2", "lr=0.3 (third)", "lr=0.3 (repeat)"}
    assert names <= charts(tmp_path / "report.html")["Loss"].keys()
    assert "lr=0.2 second finished" in section(tmp_path / "report.html", "overview")
    config = tmp_path / "second/config.yaml"
    config.write_text(config.read_text().replace("true", "false"))
    assert "lr=0.2 augment.flip=false" in charts(write_report([tmp_path]))["Loss"]


def test_the_charts_hold_the_logged_values(run):
    page = write_report([run])
    assert page == run / "report.html"
    rows, drawn = read_rows(run / "metrics.jsonl"), charts(page)
    applied = [row for row in rows if row.get("loss")]
    assert numbers(drawn["Loss"]["first"]["y"]) == [row["loss"] for row in applied]
    assert numbers(drawn["Gradient norm"]["first"]["y"]) == [row["grad_norm"] for row in applied]
    accuracies = [row["eval"]["val"]["acc"] for row in rows if row["event"] == "eval"]
    assert numbers(drawn["acc"]["first val"]["y"]) == accuracies
    assert numbers(drawn["bleu"]["first eval"]["y"]) == [31.5]
    assert numbers(drawn["Loss scale"]["first skips"]["x"]) == [BAD_STEP, BAD_STEP + 6]
    assert numbers(drawn["Throughput"]["first"]["y"])[0] == pytest.approx(8 / rows[1]["seconds"])
    assert [line["x0"] for line in drawn["Loss"]["layout"]["shapes"]] == [6]
    assert "max_consecutive_skips: 25 → 7" in section(page, "resumes")
    assert "finished 12 2" in section(page, "overview")


def test_runs_are_overlaid_with_the_settings_that_differ(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "again" / "first")
    config = b"\xef\xbb\xbflr: 3e-4\r\nmodel: linear\r\naugment: {flip: true}\r\n"
    (other / "config.yaml").write_bytes(config)
    assert "out.html" in truestep("report", run, other, "--out", tmp_path / "out.html").out
    assert "again/first" in charts(tmp_path / "out.html")["Loss"]
    assert section(tmp_path / "out.html", "differences").endswith("again/first lr 0.1 0.0003")


def test_a_run_in_progress_is_reported_as_far_as_it_has_come(run):
    with pytest.raises(Crash):
        train(run, epochs=3, extra=[CrashAt(14)])
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"event":"step","step":15,"ep')
    page = write_report([run])
    assert "unfinished 14 of 18" in section(page, "overview")
    assert "bleu" not in charts(page), "the summary is of the shorter run"


def test_the_report_is_rewritten_in_a_hundredth_of_the_time_and_stops_no_run(
    tmp_path, monkeypatch, caplog
):
    page, clock, written, write_page = tmp_path / "report.html", [0.0], [], live.write_page

    def slow_write(*arguments, **options):
        clock[0] += 0.35
        written.append(len(steps))
        write_page(*arguments, **options)
        assert not is_final(page)
        pages.append(section(page, "overview"))

    def take_ten_seconds(trainer):
        steps.append(trainer.global_step)
        clock[0] += 10
        if trainer.global_step == 10:
            page.unlink()
            page.mkdir()

    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(live, "write_page", slow_write)
    monkeypatch.setattr("truestep.callbacks.row_file.FLUSH_SECONDS", -1)
    steps, pages = [], []
    hooks = [Calls("on_step_settled", take_ten_seconds), live.LiveReport(tmp_path, page)]
    train(tmp_path, epochs=3, extra=hooks)
    assert (written, len(steps)) == ([1, 3, 7, 11, 15], 18)
    assert "unfinished 7 of 18" in pages[-1]
    assert caplog.text.count("without an up-to-date report") == 1
    assert not list(tmp_path.glob(".partial*"))


@pytest.mark.parametrize("is_in_store", [False, True])
def test_the_command_keeps_a_report_beside_each_checkpoint(is_in_store, tmp_path, monkeypatch):
    out = f"memory://{tmp_path.name}/run" if is_in_store else tmp_path / "run"
    pages, write_summary = [], RunFolder.write_summary

    def read_page_first(folder, summary):
        (reader := open_run(out)).fetch()
        pages.append(reader.report.read_text(encoding="utf-8"))
        write_summary(folder, summary)

    monkeypatch.setattr(live, "FIRST_SECONDS", 0)
    monkeypatch.setattr(RunFolder, "write_summary", read_page_first)
    data = write_splits(tmp_path / "data")
    truestep("train", "classify", *TINY, "epochs=1", "--data", data, "--out", out)
    assert "rewritten while the run trains" in pages[0]
    (finished := open_run(out)).fetch()
    assert is_final(finished.report)


@pytest.mark.parametrize(("lowest", "axis"), [(0.4, "log"), (0, "log"), (-0.1, None)])
def test_losses_have_a_log_scale_unless_one_is_negative(run, lowest, axis):
    losses = {step: lowest if step == 5 else 0.5 + step / 100 for step in range(1, 13)}
    rewrite_steps(run, lambda row: {"loss": (x := losses[row["step"]]), "terms": {"box": x}})
    drawn = charts(write_report([run]))
    assert [drawn[name]["layout"]["yaxis"].get("type") for name in ("Loss", "box")] == [axis] * 2


def test_a_branch_is_drawn_from_where_it_left_its_parent(run, tmp_path):
    rows, branch = read_rows(run / "metrics.jsonl"), tmp_path / "branch"
    branch.mkdir()
    resume = next(index for index, row in enumerate(rows) if row["event"] == "resume")
    (branch / "metrics.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows[resume:]))
    rewrite_steps(branch, lambda _: {"loss": 0.125})
    record = {"run": "../before-a-move", "step": 6, "log_time": rows[0]["time"]}
    (branch / "parent.json").write_text(json.dumps(record))

    page = write_report([branch, run])
    at_fork = next(row["loss"] for row in rows if (row["event"], row["step"]) == ("step", 6))
    fork = charts(page)["Loss"]["branch fork"]
    assert [numbers(fork[axis]) for axis in "xy"] == [[6, 7], [at_fork, 0.125]]
    assert "first, at step 6" in section(page, "overview")
    assert section(page, "resumes").count("max_consecutive_skips: 25 → 7") == 2

    alone = write_report([branch])
    assert charts(alone)["Loss"]["layout"]["xaxis"]["range"][0] == 6
    assert "before-a-move, at step 6" in section(alone, "overview")


@pytest.mark.parametrize("lines", [0, 1, 2])
def test_a_run_that_has_barely_begun_has_a_report(run, lines):
    kept = (run / "metrics.jsonl").read_text().splitlines(keepends=True)[:lines]
    (run / "metrics.jsonl").write_text("".join(kept))
    page = write_report([run / "metrics.jsonl"])
    assert ("No step has been logged yet" in page.read_text(encoding="utf-8")) == (lines < 2)


def test_a_run_that_only_skipped_has_a_report(run):
    rows = read_rows(run / "metrics.jsonl")
    (run / "metrics.jsonl").write_text(json.dumps(rows[BAD_STEP]) + "\n")
    assert numbers(charts(write_report([run]))["Loss scale"]["first skips"]["x"]) == [BAD_STEP]


def test_a_log_saved_on_windows_gives_the_same_page(run):
    clean = write_report([run]).read_bytes()
    text = (run / "metrics.jsonl").read_text() + "\n"
    (run / "metrics.jsonl").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert write_report([run]).read_bytes() == clean


def test_a_long_log_is_reduced_but_keeps_one_steps_spike(run):
    row = read_rows(run / "metrics.jsonl")[1] | {"loss": 1.0}
    odd = {12_345: {"loss": 77.0}, 15_001: {"skipped": True, "loss": None, "loss_scale": 64.0}}
    lines = (json.dumps(row | {"step": step} | odd.get(step, {})) for step in range(1, 20_001))
    (run / "metrics.jsonl").write_text("\n".join(lines) + "\n")
    drawn = charts(write_report([run]))
    means = numbers(drawn["Loss"]["first"]["y"])
    assert len(means) == 250
    assert sum(means) == pytest.approx(250 + 76 / 80)
    assert max(numbers(drawn["Loss"]["band"]["y"])) == 77
    assert max(numbers(drawn["Loss scale"]["first"]["y"])) == 64
    assert numbers(drawn["Loss scale"]["first skips"]["x"]) == [15_001]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.jsonl", "step,loss\n1,0.5\n", r"metrics\.jsonl:1: not a row"),
        ("metrics.jsonl", '{"event":"step","step":1}\n', r"metrics\.jsonl:1: .*loss"),
        ("metrics.jsonl", "[" * 100_000 + "\n", r"metrics\.jsonl:1: not a row"),
        ("summary.json", "[1]", r"summary\.json is damaged"),
        ("findings.json", "{}", r"findings\.json is damaged"),
        ("parent.json", "{}", r"parent\.json is damaged"),
        ("config.yaml", "lr: [", r"config\.yaml.*not valid YAML"),
    ],
    ids=["csv", "few keys", "deep", "summary", "findings", "parent", "config"],
)
def test_a_damaged_file_is_named(run, name, content, message):
    (run / name).write_text(content)
    assert re.search(message, refusal("report", run))


def test_wrong_paths_are_named(run, tmp_path):
    assert "does not exist" in refusal("report", tmp_path / "nowhere")
    assert "has no metrics.jsonl" in refusal("report", run / "checkpoints")
    assert "must end in .html" in refusal("report", run, "--out", run / "metrics.jsonl")
    assert "Can't write" in refusal("report", run, "--out", run / "config.yaml" / "a.html")


PROBE = """<script>(async () => {
  const pause = () => new Promise((resolve) => setTimeout(resolve, 100));
  const all = [...document.querySelectorAll(".chart")];
  const traces = () => all.map((chart) => chart.querySelectorAll(".scatterlayer .trace").length);
  const seen = { before: traces() };
  Plotly.Fx.hover(all[0], { xval: 2 });
  await pause();
  seen.hover = all[0].querySelector(".hoverlayer").textContent;
  await Plotly.relayout(all[0], { "xaxis.range[0]": 2, "xaxis.range[1]": 5 });
  await pause();
  seen.ranges = all.map((chart) => chart.layout.xaxis.range);
  document.querySelector("#overview input").click();
  await pause();
  seen.after = traces();
  seen.title = document.title;
  seen.injected = document.querySelectorAll("#injected, img").length;
  seen.text = document.body.innerText;
  seen.fetched = performance.getEntriesByType("resource").length;
  document.body.textContent = JSON.stringify(seen);
})()</script>"""


def test_the_page_works_in_a_browser_and_text_stays_text(run, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs Chromium on PATH")
    name = MARKUP.replace("/", "")
    other = train(
        tmp_path / name, eval_sets=[MARKUP], metrics={name: lambda output, _: output[:, 0]}
    )
    (other / "config.yaml").write_text(json.dumps({"note": f"</script>{MARKUP}"}))
    rewrite_steps(other, lambda row: {"data_seconds": row["seconds"] / 2})
    table = Table(title=MARKUP, note=MARKUP, headings=[MARKUP], rows=[[MARKUP]])
    found = Findings(step=12, sections=[table, Confusion(classes=[MARKUP], counts=[[1]])])
    (other / "findings.json").write_text(found.model_dump_json())
    page = write_report([run, other])
    page.write_text(page.read_text(encoding="utf-8") + PROBE, encoding="utf-8")

    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync virtual-time-budget=5000 dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    profile = f"--user-data-dir={tmp_path / 'profile'}"
    command = [chromium, *(f"--{flag}" for flag in flags.split()), profile, page.as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, timeout=180).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(\{.*\})\s*</body>", document, re.S)[1]))

    # Loss, three scores, scale, norm, throughput and waiting. Hiding a run leaves the other.
    assert seen["before"] == [4, 1, 1, 1, 4, 2, 2, 2]
    assert seen["after"] == [2, 0, 0, 1, 2, 1, 1, 1]
    assert seen["ranges"] == [[2, 5]] * 8
    assert (seen["injected"], seen["fetched"]) == (0, 0)
    assert name in seen["title"]
    assert name[:20] in seen["hover"]
    assert f"</script>{MARKUP}" in seen["text"]
    assert f"{MARKUP}/{name}" in seen["text"]
