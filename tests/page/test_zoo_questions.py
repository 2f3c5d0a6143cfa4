"""The list's columns and filters, a version's relatives, and what is derived or downloaded from it."""

import csv
import io
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

import ingest
from tests.page.hands import HOSTILE, choose, expect_status, open_tab, press
from tests.support.bundles import make_bundle
from tests.support.models import model
from tests.support.registries import add, chunk_file, flip, layers, save, square
from tests.support.running import add_model, run_cli
from tests.support.serving import serving, untarred
from tests.support.variants import derive

pytestmark = pytest.mark.slow

CONTRIB = "g (float[N] x) => (float[N] y) { y = com.microsoft.Gelu(x) }"
UNKNOWN = "g (float[N, 32] x) => (float[N, 32] y) { m = MatMul(x, w) y = acme.Mystery(m) }"


@pytest.fixture(scope="module")
def registry(served):
    registry = ingest.Registry(served.registry)
    add(registry, layers(1, 2, 3), "zoo/large")
    add(registry, layers(4), "zoo/=1+1")
    add(registry, model(CONTRIB, opset=13, domains={"com.microsoft": 1}), "zoo/contrib")
    add(registry, model(UNKNOWN, opset=17, domains={"acme": 1}, w=square(9)), "zoo/custom")
    add(registry, model("g (uint8[4] x) => (uint8[4] y) { y = BitwiseNot(x) }", opset=18), "zoo/bits")
    registry.alias("zoo/custom", "prod")
    return registry


def downloaded(page, label="Download"):
    with page.expect_download() as download:
        press(page, label)
    return download.value.suggested_filename, download.value.path().read_bytes()


def copied_command(page):
    press(page, "Copy")
    return shlex.split(page.evaluate("navigator.clipboard.readText()"))[1:]


def test_the_list_is_sorted_filtered_and_saved(page, served, registry):
    def expect_names(*names):
        expect(page.locator("main .name")).to_have_text([f"zoo/{name}" for name in names])

    page.goto(f"{served.url}/#?q=zoo/")
    cells = page.locator("tr", has_text="zoo/custom").locator("td")
    expect(cells).to_contain_text(["zoo/custom", "@prod → 1", "1", "2", "1.02K", "kB", "17", "float32"])
    press(page, "Parameters")
    expect_names("large", "=1+1", "custom", "bits", "contrib")
    press(page, "Opset")
    press(page, "Opset")
    page.reload()
    expect_names("contrib", "custom", "bits", "=1+1", "large")
    expect(page.locator("th[aria-sort=ascending]")).to_have_text("Opset")

    page.get_by_label("only standard operators").check()
    expect_names("contrib", "bits", "=1+1", "large")
    expect(page.locator("main")).to_contain_text("4 models. 1 more does not fit")
    page.get_by_label("Fits opset").press_sequentially("11")
    fitting = [row["name"] for row in registry.fits("zoo/*", opset=11, standard=True) if row["fits"]]
    expect(page.locator("main")).to_contain_text(f"{len(fitting)} models. {5 - len(fitting)} more")
    name, content = downloaded(page, "Download CSV")
    rows = [*csv.DictReader(io.StringIO(content.decode("utf-8-sig")))]
    assert (name, sorted(row["name"] for row in rows)) == ("models.csv", fitting)
    assert [row["name"] for row in rows] == page.locator("main .name").all_inner_texts()
    for opset in ("99", "5"):
        page.get_by_label("Fits opset").fill(opset)
        expect(page.get_by_role("alert")).to_contain_text(f"not {opset}")


def test_variants_are_derived_followed_and_set_side_by_side(page, served, registry, tmp_path):
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    add(registry, model("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=weights), "base")
    np.savez(tmp_path / "sample.npz", x=np.ones((2, 64), np.float32))
    page.goto(f"{served.url}/#base?tab=variants")
    form, rows = (
        page.locator(".derive"),
        page.locator(".card", has_text="of this version").locator("tbody tr"),
    )
    expect(page.locator("main")).to_contain_text("None has been derived")
    press(form, "Derive")
    expect(form.get_by_role("alert")).to_contain_text("there is no step")

    form.get_by_label("Compute in").select_option("float16")
    form.get_by_label("Largest error").fill("2,5 %")
    form.get_by_label("Choose sample inputs").set_input_files(tmp_path / "sample.npz")
    press(form, "Derive")
    expect(form.locator("li .chip")).to_have_text("published")
    half = registry.open("base-float16").manifest.provenance.variant
    assert (half.steps.max_error, half.note) == (0.025, "on given inputs")
    expect(form).to_contain_text("next version, after base-float16@1")

    form.get_by_label("Compute in").select_option("")
    form.get_by_label("Store weights as").select_option("int8")
    form.get_by_label("Largest error").fill("")
    form.get_by_label("Name", exact=True).fill(HOSTILE)
    form.get_by_text("Fix sizes").click()
    form.get_by_label("Fixed sizes").fill("N 2")
    press(form, "Derive")
    expect(form.get_by_role("alert")).to_contain_text("as batch=1")
    form.get_by_label("Fixed sizes").fill(" N = 2,")
    press(form, "Derive")
    expect(rows).to_contain_text(["base-float16@1compute in float16", f"{HOSTILE}@1N = 2, weights as int8"])

    boxes = [point.bounding_box() for point in page.locator(".point").all()]
    assert [box["x"] for box in boxes] == sorted((box["x"] for box in boxes), reverse=True)
    assert boxes[0]["y"] > boxes[1]["y"] > boxes[2]["y"]
    rows.get_by_role("link", name="base-float16@1").click()
    origin = page.locator(".card", has_text="Derived from")
    expect(origin.locator("dd")).to_contain_text(
        ["base@1", "compute in float16", "kB", f"{100 * half.error:.3g}%"]
    )
    expect(page.locator(".card", has_text="of its parent").locator("tbody tr")).to_have_count(2)

    form.get_by_label("Compute in").select_option("float16")
    press(form, "Derive")
    expect(form.get_by_role("alert")).to_contain_text("“Compute in” float16 would change nothing")
    open_tab(page, "Related")
    expect(page.locator("main tbody tr", has_text="base@1")).to_contain_text("variant")
    registry.remove("base")
    open_tab(page, "Variants")
    expect(origin).to_contain_text("base@1 (not in this registry)")


def test_points_that_would_hide_each_other_share_a_label(page, served, registry):
    add(registry, model("g (float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }", w=square(3)), "dense")
    for size in (1, 2):
        derive(registry, "dense", f"dense{size}", dims={"N": size})
    page.goto(f"{served.url}/#dense?tab=variants")
    expect(page.locator(".point")).to_have_text(["P, 1, 2"])


def test_each_download_has_its_own_name_and_a_pinned_command(page, served, registry, tmp_path):
    digest = add(registry, model(CONTRIB, opset=13, domains={"com.microsoft": 1}), "gelu").manifest.digest
    page.goto(f"{served.url}/#gelu?tab=download")
    saved, commands = {}, {}

    def save_as(kind):
        saved[kind], commands[kind] = downloaded(page), copied_command(page)

    save_as("source")
    page.get_by_label("Opset", exact=True).fill("18")
    save_as("18")
    page.get_by_label("only standard operators").check()
    save_as("standard")
    for label in ("The original", "A NumPy module"):
        page.get_by_label(label).check()
        save_as(label)
    assert len({name for name, _ in saved.values()}) == len({words[2] for words in commands.values()}) == 5
    assert {words[1] for words in commands.values()} == {f"gelu@blake3:{digest}"}
    assert {node.domain for node in onnx.load_from_string(saved["standard"][1]).graph.node} == {""}

    add(registry, layers(1), "gelu")
    for kind, words in commands.items():
        assert run_cli(tmp_path, *words).returncode == 0
        if (out := tmp_path / words[2]).is_file():
            assert out.read_bytes() == saved[kind][1]
    assert untarred(saved["A NumPy module"][1]) == {"model.py": (out / "model.py").read_bytes()}
    script = "import model, numpy; print(round(float(model.run(numpy.ones(1, 'f'))[0][0]), 3))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=out, text=True) == "0.841\n"


def test_damage_late_in_a_download_is_said_and_nothing_is_saved(page, served, registry):
    add(registry, layers(81, 82, side=1024), "late")
    flip(chunk_file(registry, "late", 1), 5)
    downloads = []
    page.on("download", lambda download: downloads.append(download))
    page.goto(f"{served.url}/#late?tab=download")
    for label in ("The original", "the source's opset", "A NumPy module"):  # none waits for the one before
        page.get_by_label(label).check()
        press(page, "Download")
    said = "does not match its digest. Upload its source again"
    expect(page.locator("main").get_by_role("alert")).to_contain_text([said] * 3)
    assert downloads == []


def test_each_kind_of_damage_has_its_remedy_and_the_csv_admits_it(page, served, registry):
    for name in ("harm/labels", "harm/manifest"):
        add(registry, layers(5), name)
    registry.alias("harm/labels", "prod")
    (served.registry / registry.repository.history("harm/labels").key(1)).with_name("labels.json").write_text(
        "junk"
    )
    flip(served.registry / registry.repository.history("harm/manifest").key(1), 40)
    page.goto(f"{served.url}/#?q=harm/")
    downloaded(page, "Download CSV")
    for said in ("or have them reset.", "or remove the version.", "CSV leaves out"):
        expect(page.get_by_role("alert").filter(has_text=said)).to_have_count(1)
    expect(page.locator("main")).not_to_contain_text("`")
    registry.reset_labels("harm/labels")
    registry.remove("harm/manifest@1", force=True)


def test_commands_tell_namesakes_apart_and_keep_their_spaces(page, served, registry):
    commands = []
    for seed, name in enumerate(["two  spaces/model", "other/model"]):
        add(registry, layers(seed), name)
        page.goto(f"{served.url}/#{name}?tab=download")
        expect(page.locator("h1")).to_have_text(f"{name}@1")
        commands.append(copied_command(page))
    assert commands[0][1].startswith("two  spaces/model@") and commands[0][2] != commands[1][2]


def test_a_bundle_names_its_parts_and_compares_a_new_one(page, served, registry, tmp_path):
    folder = make_bundle(tmp_path / "bundle")
    for _ in range(2):
        assert run_cli(tmp_path, "add", folder, "--bundle", "--registry", served.registry).returncode == 0
        add_model(folder / "new.onnx", 7)
    page.goto(f"{served.url}/#bundle@1")
    tensors = page.locator(".card", has_text="Largest tensors").locator("tbody tr")
    expect(tensors).to_contain_text(["in onnx/decoder.onnx", "in onnx/twin.onnx", "in encoder.onnx"])
    open_tab(page, "Compare")
    expect(page.get_by_label("From")).to_have_value("bundle@1")
    expect(page.get_by_label("To", exact=True)).to_have_value("bundle@2")
    expect(page.locator("tr", has_text="new.onnx").locator("ins")).to_contain_text("bytes")
    page.get_by_label("From").select_option(label="another model…")
    expect(page.get_by_label("To", exact=True)).to_have_value("bundle@1")
    page.goto(f"{served.url}/#bundle@2?tab=compare&part=new.onnx")
    expect(page.locator("tr", has_text="Add").locator("del, ins")).to_have_text(["", "1"])


def test_a_partial_cost_says_so_and_keeps_its_sizes(page, served, registry):
    page.goto(f"{served.url}/#zoo/custom?tab=cost")
    page.get_by_label("N", exact=True).fill("2")
    for tab in ("Files", "Cost"):
        open_tab(page, tab)
    expect(page.locator("dl div", has_text="Multiply-accumulates").locator("dd")).to_have_text(
        "at least 2,048"
    )


def test_the_page_does_its_jobs_on_a_bucket(page, in_bucket, tmp_path):
    source = save(layers(1, 2, side=300), tmp_path / "remote.onnx")
    with serving(tmp_path, "--registry", in_bucket.url) as served:
        page.goto(served.url)
        choose(page, source)
        press(page, "Upload 1 model")
        expect_status(page, "remote@1", "published")
        page.get_by_label("Fits opset").fill("11")
        expect(page.locator("main tbody tr")).to_contain_text("180K")
        page.locator("main").get_by_role("link", name="remote").click()
        press(page, "+ Alias")
        page.get_by_label("Alias", exact=True).fill("prod")
        press(page, "Set alias")
        press(page, "Undo")
        expect(page.locator(".done")).to_contain_text("Undone")
        open_tab(page, "Variants")
        page.get_by_label("Store weights as").select_option("float16")
        press(page, "Derive")
        expect(page.locator(".point")).to_have_count(2)
        open_tab(page, "Related")
        expect(page.locator("main tbody tr")).to_contain_text("remote-float16-weights@1variant")
        open_tab(page, "Download")
        page.get_by_label("The original").check()
        assert downloaded(page) == ("remote@1.onnx", source.read_bytes())
    assert [entry.action for entry in in_bucket.log("remote")] == ["publish", "alias", "unalias"]
