"""A dump folder's `index.html`, in headless Chromium."""

import shutil

import browser
import pytest
import torch
from torch.export import Dim

import fxmlir
from fxmlir.passes import canonicalize
from fxmlir.tools import demo

pytestmark = pytest.mark.skipif(browser.CHROMIUM is None, reason="no Chromium on PATH")
MARKUP = "</script><img src=x onerror=alert(1)><!-- /* js */"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with browser.launch(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def show(page, tmp_path):
    """Opens the last page written, with no file beside it, and expects no error or request."""

    def open_alone():
        alone = tmp_path / "alone.html"
        shutil.copy(max(tmp_path.glob("graph-*/index.html")), alone)
        page.open(alone)

    yield open_alone
    assert page.errors == []
    assert len(page.seen("Network.requestWillBeSent")) == 1


class Layers(torch.nn.Module):
    def forward(self, x, w):
        for _ in range(40):
            x = (x @ w).softmax(-1) / 4 + x
        return x


def test_page(page, show, tmp_path):
    exported = torch.export.export(Layers(), (torch.randn(4, 8), torch.randn(8, 8)))
    exported.graph.find_nodes(op="output")[0].prev.meta["stack_trace"] = f'File "{MARKUP}", line 3'
    report = fxmlir.fuse(exported, target="interpret", strict=True, dump_dir=tmp_path)[1].report
    show()

    assert page.texts("#totals .figure")[0] == "Launches160 → 80"
    assert page.texts(".box.kernel g")[0] == "softmaxdivadd"
    assert [len(page.texts(f".box.{kind}")) for kind in ("kernel", "native")] == [40, 40]
    page.search("add_39")
    assert page.texts("#found") == ["1 of 1"]
    assert page.run("document.querySelector('.canvas').scrollTop") > 4000
    assert f"{MARKUP}:3" in page.texts("aside small")
    page.click(".box.native")
    assert page.texts("aside p") == [report.native[0].reason]

    assert page.texts("nav a[href^='#pass'] span")[:3] == ["import", "effects", "decompose"]
    assert all(time.endswith("s") for time in page.texts("nav .time")[1:])
    page.go("#pass/3")
    assert page.texts(".plus, .minus") == ["+80", "\N{MINUS SIGN}80"]
    assert page.texts(".removed .op")[:2] == ['"fx.constant"', '"fx.div"']
    assert page.texts(".added .op")[:2] == ['"fx.constant"', '"fx.mul"']
    page.click(".bar button:last-child")
    assert len(page.texts(".row")) < 80  # of some 600
    page.search("%matmul_39 =")
    assert "".join(page.texts(".current mark")) == "%matmul_39 ="

    page.go(f"#kernel/{report.calls[0].kernel}")
    assert "x = (x @ w).softmax(-1) / 4 + x" in page.texts("aside code")
    assert page.texts(".meter span") == ["35.8 kB", "15.4 kB", "120", "40"]
    assert {'"fx.reduce"', "tl.load"} <= set(page.texts(".op"))
    page.run("document.querySelector('aside .entry').onmouseenter()")
    assert any("fx.exp" in text for text in page.texts(".row.lit"))
    assert any("libdevice.exp" in text for text in page.texts(".row.lit"))
    assert page.texts("img") == []


def test_page_of_a_failure(page, show, tmp_path, monkeypatch):
    monkeypatch.setattr(canonicalize, "run", lambda module: {}[MARKUP])
    with pytest.raises(fxmlir.CompileError):
        fxmlir.compile(torch.nn.ReLU(), (torch.ones(3),), strict=True, dump_dir=tmp_path)
    show()
    assert MARKUP in page.texts(".failure")[0]
    assert page.texts("h2") == ["decompose"]


@pytest.mark.sweep
def test_eighty_layers(page, show, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "LAYERS", 80)
    tokens = torch.zeros(2, 16, dtype=torch.long)
    shapes = ({0: Dim.DYNAMIC},)
    fxmlir.compile(demo.Llama(), (tokens,), dynamic_shapes=shapes, strict=True, dump_dir=tmp_path)
    show()
    assert len(page.texts(".box.kernel")) > 320
    for number in range(7):
        page.go(f"#pass/{number}")
        assert 0 < len(page.texts(".row")) < 80
