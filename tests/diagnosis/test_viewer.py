"""A dump folder's `index.html`, in headless Chromium and Firefox at 1,280 pixels."""

import json
import re
from pathlib import Path

import browser
import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import fxmlir
from fxmlir import profiling
from fxmlir.passes import canonicalize
from fxmlir.tools import demo

MARKUP = "</script><img src=x onerror=alert(1)><!-- /* js */"


@pytest.fixture(scope="module", params=browser.BROWSERS)
def window(request, tmp_path_factory):
    if browser.BROWSERS[request.param].PROGRAM is None:
        pytest.skip(f"no {request.param} on PATH")
    with browser.launch(request.param, tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def page(window, tmp_path):
    """`show` opens a folder's page with no file beside it. It must make no error or request."""

    def show(folder, address=""):
        assert window.errors == []
        window.open(browser.watched_copy(folder / "index.html", tmp_path / "alone.html"), address)

    window.show = show
    yield window
    errors = window.errors
    window.navigate("about:blank")
    assert errors == []


class Wrapper(torch.nn.Module):
    def forward(self, func, *args, **kwargs):
        return func(*args, **kwargs)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64, False) for _ in range(20))
        self.wrapper = Wrapper()

    def forward(self, x, cache, small, large):
        for layer in self.layers:
            x = F.silu(layer(x)) * x + x
        first = self.wrapper(torch.tanh, x.msort()).erf().softmax(-1)
        row = cache[0]
        cache.uniform_()
        twice = (x.cos() - x.cos()) * row
        return first, twice.repeat(999, 1).t().sort()[0], small.sinh(), large.sinh()


def net_inputs():
    others = (torch.ones(2, dtype=dtype) for dtype in (torch.complex64, torch.uint32))
    return torch.randn(8, 64), torch.randn(8, 64), *others


def line_of(text):
    lines = Path(__file__).read_text().splitlines()
    return next(n for n, line in enumerate(lines, 1) if text in line)


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """The folder of a graph that was compiled for a GPU."""
    exported = torch.export.export(Net(), net_inputs())
    (node,) = (node for node in exported.graph.nodes if node.name == "sort")
    node.meta["stack_trace"] = f'File "{MARKUP}", line 3'
    parent = tmp_path_factory.mktemp("dumps")
    fxmlir.fuse(exported, target="cuda", arch="sm_90", strict=True, dump_dir=parent)
    return parent / "graph-000"


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    def model(x, y):
        return (x.sin() @ y).sum(0).msort().neg()

    parent = tmp_path_factory.mktemp("dumps")
    profiling.profile(model, (torch.randn(64, 32), torch.randn(32, 32)), dump_dir=parent)
    return parent / "graph-000"


def label_of(folder, node):
    calls = json.loads((folder / "report.json").read_text())["calls"]
    return next(call["label"] for call in calls if node in call["nodes"])


def pass_named(folder, name):
    return f"#pass/{int(next(folder.glob(f'*-{name}.mlir')).name[:2])}"


def chosen_nodes(page):
    heading = "[...document.querySelectorAll('aside h3')].find(h => h.textContent == 'Nodes')"
    return page.run(f"{heading}.nextSibling.textContent").split()


def test_the_graph_a_pass_and_a_kernel(page, net):
    page.show(net)
    report = json.loads((net / "report.json").read_text())
    launches = (report[key]["launches"] for key in ("before", "after"))
    assert page.texts("#totals .figure")[0] == "Launches{} → {}".format(*launches)
    assert page.texts(".box.kernel g")[0] == "silumuladd"
    counts = [len(page.texts(f".box.{kind}")) for kind in ("kernel", "native")]
    assert counts == [len(report["calls"]), len(report["native"])]
    assert page.run("document.documentElement.scrollHeight <= innerHeight")
    page.search("sort")
    assert f"{MARKUP}:3" in page.texts("aside small")
    assert page.texts("img") == []

    assert page.texts("nav a[href^='#pass'] span")[:3] == ["import", "effects", "decompose"]
    assert all(time.endswith("s") for time in page.texts("nav .time")[1:])
    page.go(pass_named(net, "cse"))
    assert '"fx.constant"' in page.texts(".removed .op")
    folds = len(page.texts(".fold"))
    page.click(".fold")
    assert len(page.texts(".fold")) == folds - 1

    page.go(f"#kernel/{label_of(net, 'silu')}")
    assert "x = F.silu(layer(x)) * x + x" in page.texts("aside code")
    assert page.texts(".meter span")[2:] == ["60", "20"]
    assert {'"fx.exp"', "tl.load"} <= set(page.texts(".op"))
    page.of("aside .entry", ".onmouseenter()")
    assert any("fx.exp" in text for text in page.texts(".row.lit"))
    assert any("libdevice.exp" in text for text in page.texts(".row.lit"))


def test_page_of_a_failure(page, tmp_path, monkeypatch):
    monkeypatch.setattr(canonicalize, "run", lambda module: {}[MARKUP])
    with pytest.raises(fxmlir.CompileError):
        fxmlir.compile(torch.nn.ReLU(), (torch.ones(3),), strict=True, dump_dir=tmp_path)
    page.show(tmp_path / "graph-000")
    assert MARKUP in page.texts(".failure")[0]
    assert page.texts("h2") == ["decompose"]


def test_a_long_listing_is_selected_and_copied_whole(page, net):
    label = label_of(net, "softmax")
    ptx = (net / f"{label}.ptx").read_text()
    assert ptx.count("\n") > 340
    page.show(net, f"#kernel/{label}?tab=PTX")
    scroll_to_end = (".listing .code", ".scrollTo(0, 1e6)")

    page.drag(*(page.middle(f".listing .row:nth-child({n})") for n in (5, 8)))
    selected = page.run("getSelection().toString()")
    page.of(*scroll_to_end)
    page.until("!!document.querySelector('.listing .chunk:last-child .row')")
    assert page.run("getSelection().toString()") == selected != ""

    page.show(net, f"#kernel/{label}?tab=PTX")
    page.click(".listing .row")
    page.press("a", control=True)
    page.of(*scroll_to_end)
    page.press("c", control=True)
    assert page.clipboard().strip() == ptx.strip()

    page.click(".ir .copy")
    assert re.search(r"func\.func @kernel_\w+.*#loc", page.clipboard(), re.DOTALL)
    page.click(".listing .copy")
    assert page.clipboard() == ptx
    page.go("#pass/0")
    page.click(".copy")
    assert page.clipboard() == (net / "00-import.mlir").read_text()


def test_back_restores_the_view_before(page, net):
    page.show(net)
    page.search("add_17")
    page.of(".canvas", ".scrollBy(0, 123)")

    def state():
        scroll = page.of(".canvas", ".scrollTop")
        return page.of("#search", ".value"), page.texts("#found"), chosen_nodes(page), scroll

    before = state()
    assert before[-1] > 1000
    page.click("aside h2 a")
    assert page.texts(".calls span") == ["Call 18 of 20"]
    assert page.of("#search", ".value") == ""
    page.back()
    assert state() == before
    page.back()
    assert (page.of("#search", ".value"), page.texts(".chosen, .match")) == ("", [])
    assert page.of(".canvas", ".scrollTop") == 0


def test_the_address_follows_a_box_and_a_tab(page, net):
    page.show(net, "#graph?q=silu_3")
    page.click(".box.native[aria-label$='msort.default']")
    page.show(net, page.run("location.hash"))
    assert chosen_nodes(page) == ["msort"]

    page.go(f"#kernel/{label_of(net, 'tanh')}")
    page.press_button("TTGIR")
    page.show(net, page.run("location.hash"))
    assert page.texts("h2") == [label_of(net, "tanh")]
    assert page.texts("button[aria-pressed='true']") == ["TTGIR"]


def test_a_bad_address_says_so(page, net):
    page.show(net, "#kernel/nope")
    assert page.texts("[role='alert']")[0].startswith('This page has no kernel "nope".')
    for bad in ("pass/99", "graph?box=length", "pass/1?tab=PTX", "%zz", "costs?sort=seconds"):
        page.run(f"new Promise(done => {{ onhashchange = () => done(); location.hash = '{bad}' }})")
        page.settle()
        assert len(page.texts("[role='alert']")) == 1, bad
    page.click("[role='alert'] a")
    assert page.texts(".bar h2") == ["Graph"]


def test_kernels_are_ranked_by_bytes(page, net):
    moved = {}
    for call in json.loads((net / "report.json").read_text())["calls"]:
        moved[call["label"]] = moved.get(call["label"], 0) + call["after"]["bytes"]
    ranked = sorted(moved, key=lambda label: -moved[label])
    assert ranked != list(moved)
    page.show(net, "#costs")
    assert page.texts("tbody th") == page.texts("nav a[href^='#kernel'] > span") == ranked


def test_times_are_shown_and_sorted_by(page, profiled):
    rows = json.loads((profiled / "profile.json").read_text())["rows"]

    def names_by(key):
        ranked = sorted(rows, key=lambda row: -row[key])
        return [row["name"].removeprefix("aten.").removesuffix(".default") for row in ranked]

    page.show(profiled, "#costs")
    assert page.texts("tbody th") == names_by("seconds")
    page.press_button("Bytes")
    assert page.texts("tbody th") == names_by("bytes")
    kernels = [row["name"] for row in rows if row["kernel"]]
    assert page.texts("nav a[href^='#kernel'] > span") == kernels
    page.click("tbody a[href^='#graph']")
    assert page.texts("aside h3")[0] == "Time, in 1 call"
    assert all(re.search(r" · [\d.]+ [µm]?s$", t) for t in page.texts(".box.native, .box.kernel"))
    page.go(f"#kernel/{kernels[0]}")
    assert "% of all; " in page.texts(".speed")[0]


def test_a_profile_with_no_graph_is_a_table(page, tmp_path):
    fast = fxmlir.compile(torch.nn.ReLU(), inputs := (torch.ones(3),))
    (row,) = profiling.profile(fast, inputs, dump_dir=tmp_path).rows
    page.show(tmp_path / "graph-000")
    assert page.texts("tbody th") == [row.name]


def test_a_kernel_names_its_inputs_and_a_native_producer(page, net):
    page.show(net, f"#kernel/{label_of(net, 'silu')}?call=2")
    assert page.texts(".read code") == ["in0 = linear_2", "in1 = add_1"]
    reason = "linear_2: left to PyTorch (matrix product: PyTorch has a better kernel)"
    assert reason in page.texts("aside p")
    page.click(".read a")
    assert chosen_nodes(page) == ["linear_2"]
    assert "layers.2.weight" in page.texts(".read code")


def test_the_source_is_the_models_line_with_the_stack_behind_it(page, net):
    page.show(net, f"#kernel/{label_of(net, 'tanh')}")
    shown = page.texts("aside [data-source] > code")[0]
    assert shown.startswith("first = self.wrapper(torch.tanh")
    assert page.texts(".ir .row .comment")[0].endswith(f":{line_of('first = self.wrapper')}")
    assert not page.of("details code", ".checkVisibility()")
    page.click("summary")
    assert page.of("details code", ".checkVisibility()")
    assert page.texts("details[open] code") == [shown, "return func(*args, **kwargs)"]


def test_search_takes_the_exact_name_first(page, net):
    page.show(net)
    for text, node in (("add_1", "add_1"), ("%silu_17", "silu_17"), ("%silu_3.1", "silu_3")):
        page.search(text)
        assert node in chosen_nodes(page), text
    page.search("uniform_")
    assert chosen_nodes(page) == ["uniform_"]
    page.search("sinh")
    assert (chosen_nodes(page), page.texts("#found")) == (["sinh"], ["1 of 3"])
    page.press("Enter")
    assert (chosen_nodes(page), page.texts("#found")) == (["sinh_1"], ["2 of 3"])
    page.search("t")  # nearly every box before its own has it
    assert page.texts("aside h2") == ["t"]

    page.go("#pass/0")
    page.search("t")  # nearly every line has it
    assert page.texts(".current")[0].strip().startswith("%t = ")
    page.go(f"#kernel/{label_of(net, 'silu')}")
    page.search("%silu_17")
    page.click("#found a")
    assert "silu_17" in chosen_nodes(page)


def test_search_explains_a_node_that_has_no_box(page, net):
    page.show(net, "#graph?q=getitem")
    assert page.texts(".why") == ["This getitem is result 0 of sort."]
    assert page.of(".chosen", ".ariaLabel") == "native aten.sort.default"
    page.search("cos_1")
    assert page.texts(".why") == ["This cos was removed by the pass cse: cos computes the same."]
    page.click("aside a[href^='#pass']")
    assert "fx.cos" in page.texts(".current.removed")[0]


def test_a_value_is_found_by_its_whole_name_only(page, net):
    page.show(net)
    for absent in ("%silu_30", "%silu.99", "%sil"):
        page.search(absent)
        assert (page.texts("#found"), page.texts(".match")) == (["no match"], []), absent
    page.search("%add_8")
    assert (chosen_nodes(page)[-1], page.texts("#found")) == ("add_8", ["1 of 1"])

    # Here each node has several values, which the printer would call %add_8 and so on.
    page.show(net, pass_named(net, "decompose") + "?tab=Whole+IR")
    text = next(net.glob("*-decompose.mlir")).read_text()
    for node in ("add_1", "add_8", "silu_10"):
        page.search(f"%{node}")
        (row,) = page.texts(".current")
        assert row.strip().startswith(f"%{node} = ")
        (location,) = re.findall(rf"%{node} = .* loc\((#loc\d+)\)", text)
        assert f'{location} = loc("{node}"' in text
    page.search("%silu_30")
    assert page.texts("#found") == ["no match"]


def test_search_takes_spaces_and_an_ops_full_name(page, net):
    page.show(net)
    for text in ("silu ", " aten.silu", "torch.ops.aten.silu.default"):
        page.search(text)
        assert (len(page.texts(".kernel.match")), chosen_nodes(page)[0]) == (20, "silu"), text
        assert page.of("#search", ".value") == text
    page.go("#costs")
    page.search("aten.silu ")
    assert page.texts(".lit th") == [label_of(net, "silu")]


@pytest.mark.parametrize(
    ("view", "scroller", "match"),
    [("#graph", ".canvas", ".chosen"), ("#pass/0", ".code", ".current")],
)
def test_enter_returns_to_the_match(page, net, view, scroller, match):
    page.show(net, view)
    page.search("%msort")
    found = page.texts("#found")
    assert page.of(scroller, ".scrollTop") > 1000
    page.of(scroller, ".scrollTo(0, 0)")
    page.press("Enter")
    assert 80 < page.of(match, ".getBoundingClientRect().top") < browser.HEIGHT
    assert page.texts("#found") == found


def test_enter_returns_from_another_box(page, net):
    page.show(net, "#graph?q=sinh")
    page.click(".box.output")
    page.of("#search", ".focus()")
    page.press("Enter")
    assert chosen_nodes(page) == ["sinh"]


def test_back_restores_folds_and_scrolling(page, net):
    page.show(net, pass_named(net, "fuse"))
    page.go(pass_named(net, "canonicalize"))
    closed = page.of(".sheet", ".offsetHeight")
    page.click(".fold")
    page.of(".code", ".scrollTo(40, 700)")

    def state():
        scroll = page.of(".code", ".scrollLeft"), page.of(".code", ".scrollTop")
        return page.of(".sheet", ".offsetHeight"), scroll

    before = state()
    assert before[0] > closed and before[1] == (40, 700)
    page.go("#costs")
    page.back()
    assert state() == before


def test_back_restores_focus_stacks_and_panes(page, net):
    page.show(net, "#graph?q=tanh")
    page.click("summary")
    page.of(".splitter", ".focus()")
    page.press("ArrowLeft")
    width = page.of("aside", ".offsetWidth")
    page.of(".chosen", ".focus()")
    page.press("Enter")
    assert page.run("document.activeElement.matches('.ir .code')")
    page.back()
    assert page.run("document.activeElement.matches('.box.chosen')")
    assert (page.of("details", ".open"), page.of("aside", ".offsetWidth")) == (True, width)
    page.press("ArrowUp")
    assert chosen_nodes(page) == ["msort"]


def test_a_diff_is_copied_with_its_signs(page, net):
    page.show(net, pass_named(net, "decompose"))
    added, removed = (int(page.texts(f".{name}")[0][1:]) for name in ("plus", "minus"))
    page.click(".copy")
    old, new, *lines = page.clipboard().splitlines()
    assert (old, new) == ("--- 01-effects.mlir", "+++ 02-decompose.mlir")
    signs = [line[0] for line in lines]
    assert (signs.count("+"), signs.count("-")) == (added, removed)
    page.click(".row.added")
    page.press("a", "c", control=True)
    assert page.clipboard().strip() == "\n".join(x for x in lines if x[0] != "@").strip()


def test_names_and_sources_sort_both_ways(page, net):
    page.show(net, "#costs")
    names = page.texts("tbody th")
    page.press_button("Kernel")
    assert page.texts("tbody th") == sorted(names) != names
    page.press_button("Kernel")
    assert page.texts("tbody th") == sorted(names, reverse=True)
    assert page.of("th[aria-sort]", ".ariaSort") == "descending"
    page.press_button("Source")
    numbers = [int(re.search(r":(\d+)", place)[1]) for place in page.texts("td.place")]
    assert numbers == sorted(numbers) and len(set(numbers)) > 2


def test_the_rows_total_is_set_against_the_headers_time(page, profiled):
    found = json.loads((profiled / "profile.json").read_text())
    page.show(profiled, "#costs")
    (note,) = page.texts(".notes")
    rows, whole = re.findall(r"([\d.]+) ([µm]?)s\b", note)[:2]
    shown = [float(n) * {"µ": 1e-6, "m": 1e-3, "": 1}[unit] for n, unit in (rows, whole)]
    measured = [sum(row["seconds"] for row in found["rows"]), found["seconds"]]
    assert shown == pytest.approx(measured, rel=0.01)
    assert page.texts("#totals b")[-1] == "{} {}s".format(*whole)
    assert "different calls" in note


def test_each_call_of_a_kernel_shows_its_own_lines(page, tmp_path):
    def model(x):
        once = (x.atan() * 3).msort()
        again = once.atan()
        return (again * 3).msort()

    fxmlir.compile(model, (torch.ones(9),), target="cuda", arch="sm_90", dump_dir=tmp_path)
    folder = tmp_path / "graph-000"
    page.show(folder, f"#kernel/{label_of(folder, 'atan')}")

    def cited(pane):
        comments = " ".join(page.texts(f"{pane} .comment"))
        return set(map(int, re.findall(r"test_viewer\.py:(\d+)", comments)))

    first = line_of("once = (x.atan()")
    assert cited(".ir") == cited(".listing") == {first}
    page.click("[aria-label='Next call']")
    assert cited(".ir") == cited(".listing") == {first + 1, first + 2}
    assert "%atan_1" in page.texts(".ir .value")
    page.press_button("Kernel form")
    assert cited(".listing") == {first + 1, first + 2}


def test_only_a_pass_shows_a_command(page, tmp_path):
    model = torch.nn.Linear(16, 16)
    fxmlir.compile(model, (torch.ones(4, 16),), freeze=True, strict=True, dump_dir=tmp_path)
    folder = tmp_path / "graph-000"
    second = max(folder.glob("*-import.mlir")).name
    page.show(folder, f"#pass/{int(second[:2])}")
    assert second[:2] != "00"
    assert page.texts(".origin") == ["Not a pass: imported from the FX graph."]
    page.go(f"#pass/{int(second[:2]) + 1}")
    assert page.texts(".command") == [f"fxmlir-opt {second} --effects --mlir-print-debuginfo"]


def test_each_link_to_a_native_op_opens_one_with_its_reason(page, net):
    page.show(net)
    reasons = page.texts("aside a small")
    assert len(set(reasons[-2:])) == 2
    for position in (len(reasons), len(reasons) - 1, len(reasons) - 1):
        page.click(f"aside a:nth-of-type({position})")
        assert page.texts("aside p")[0] == reasons[position - 1]
        page.go("#graph")


def test_a_diff_sets_an_op_beside_what_replaced_it(page, net):
    for name, successor in (("decompose", "%silu"), ("fuse", '"graph.call"')):
        page.show(net, pass_named(net, name))
        rows = page.run(
            "Array.from(document.querySelectorAll('.row'), row => [row.className, row.textContent])"
        )
        linears = [kind for kind, text in rows if '= "aten.linear' in text]
        assert len(linears) > 3 and set(linears) == {"row"}
        at = next(
            at for at, (kind, text) in enumerate(rows) if "removed" in kind and "%silu" in text
        )
        distance, text = next((n, t) for n, (kind, t) in enumerate(rows[at:]) if "added" in kind)
        assert successor in text and distance <= {"decompose": 1, "fuse": 12}[name]


def test_an_ordering_edge_is_dashed(page, net):
    page.show(net, "#graph?q=cos")
    dashes = (
        "Array.from(document.querySelectorAll('.near'), e => getComputedStyle(e).strokeDasharray)"
    )
    assert sum(style != "none" for style in page.run(dashes)) == 1
    assert "Runs after the write of" in page.texts("aside h3")


def test_a_code_pane_is_wide_and_can_be_widened(page, net):
    page.show(net, f"#kernel/{label_of(net, 'silu')}")

    def characters():
        return page.of(".listing .code", ".clientWidth") / 7.3

    usual = characters()
    assert usual > 90
    x, y = page.middle("aside + .splitter")
    page.drag((x, y), (x - 146, y))
    assert characters() == pytest.approx(usual + 20, abs=1)
    page.of("aside + .splitter", ".focus()")
    page.press("ArrowRight")
    assert characters() == pytest.approx(usual + 14.5, abs=1)
    page.click(".listing .widen")
    assert characters() > 130 and not page.of(".ir", ".checkVisibility()")


def test_boxes_are_reached_by_keyboard(page, net):
    page.show(net)
    page.of(".tabs button:last-child", ".focus()")
    page.press("Tab", "Enter")
    assert chosen_nodes(page) == ["x"]
    page.press("ArrowRight")
    assert chosen_nodes(page) == ["cache"]
    page.press("ArrowLeft", "ArrowDown", "ArrowDown")
    assert chosen_nodes(page) == ["silu", "mul", "add"]
    page.press("Enter")
    assert page.texts("h2") == [label_of(net, "silu")]


def contrast(*colours):
    """As WCAG defines it."""

    def luminance(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    dark, light = sorted(map(luminance, colours))
    return light / dark


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_matches_are_legible(page, net, scheme):
    def styles(selector, name):
        found = f"document.querySelectorAll({json.dumps(selector)})"
        return set(page.run(f"Array.from({found}, e => getComputedStyle(e).{name})"))

    page.show(net, "#graph?q=l")
    page.run(f"document.documentElement.style.colorScheme = '{scheme}'")
    (paper,) = styles(".match > rect", "fill")
    assert min(contrast(ink, paper) for ink in styles(".match > text", "fill")) >= 4.5
    page.go("#pass/0")
    page.search("e")
    (paper,) = styles("mark", "backgroundColor")
    assert min(contrast(ink, paper) for ink in styles("mark", "color")) >= 4.5


def test_the_title_names_the_view_the_model_and_the_folder(page, net):
    page.show(net)
    assert page.run("document.title") == f"Graph · Net · {net.parent.name}/graph-000"
    page.go(f"#kernel/{(label := label_of(net, 'silu'))}")
    assert page.run("document.title").startswith(f"{label} · Net")


@pytest.mark.sweep
def test_eighty_layers(page, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "LAYERS", 80)
    tokens = torch.zeros(2, 16, dtype=torch.long)
    shapes = ({0: Dim.DYNAMIC},)
    fxmlir.compile(demo.Llama(), (tokens,), dynamic_shapes=shapes, strict=True, dump_dir=tmp_path)
    page.show(tmp_path / "graph-000")
    assert len(page.texts(".box.kernel")) > 320
    for number in range(7):
        page.go(f"#pass/{number}")
        assert 0 < len(page.texts(".row")) <= 200
