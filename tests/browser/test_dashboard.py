"""Tests of the pages in Chromium. The fixture also fails a test on a console error or an outside request."""

import time

import pytest
from selenium.webdriver import ActionChains

import dashtrain
from dashtrain.cli.demo import ResidualCNN
from tests.helpers import eventually, logged, record_layers, record_scalars, report_noise, rows
from tests.timing import record_team
from tests.training import train, watched


def test_the_loss_grows_while_a_job_trains_and_pause_holds_it(browser):
    browser.wait_for_text("main", "No sessions yet")
    model, optimizer, session = watched()
    with session:
        for total in (5, 10):
            train(model, optimizer, session, steps=5)
            eventually(lambda total=total: len(browser.curve("loss")) == total)
        assert browser.curve("loss") == list(logged(session).values())
        eventually(lambda: len(browser.curve("ratios")) == 10)
        browser.wait_for_text("#status", "runningstep 9")
        browser.wait_for_text("#age", "updated")

        browser.click("#pause")
        time.sleep(1)
        train(model, optimizer, session, steps=5)
        session.flush()
        time.sleep(1.5)
        assert len(browser.curve("loss")) == 10
        browser.click("#pause")
        eventually(lambda: len(browser.curve("loss")) == 15)
    browser.wait_for_text("#status", "finished")
    assert browser.script("return document.getElementById('heat').getBoundingClientRect().bottom") <= 900

    browser.click("#to-system")
    eventually(lambda: browser.curve("memory"))
    browser.wait_for_text("#software", "CPython")
    browser.click("#to-help")
    browser.wait_for_text("main", "Reading the charts")


def test_session_and_worker_switch_and_live_in_the_url(browser):
    awkward_id = "<b>é&=#%</b>"
    for id, worker, loss in [(awkward_id, 0, 1), (awkward_id, 1, 2), ("newest", 0, 3)]:
        with dashtrain.init(id=id, worker=worker) as session:
            session.log({"loss": loss, "<a href='/x'>损失</a>": 1})
            report_noise(session, 0, names=["<b>x</b>.weight"])
    browser.open("overview")
    eventually(lambda: browser.curve("loss") == [3])
    browser.pick("session", awkward_id)
    eventually(lambda: browser.curve("loss") == [1])
    browser.pick("worker", "1")
    eventually(lambda: browser.curve("loss") == [2])
    assert browser.script("return [...new URLSearchParams(location.search)]") == [
        ["session", awkward_id],
        ["worker", "1"],
    ]
    browser.wait_for_text("#scalars", "<a href='/x'>损失</a>")
    browser.wait_for_text("#heat .ytick", "<b>x</b>")
    browser.assert_clean()

    browser.click("#to-system")
    browser.wait_for_text("#process", "Process")
    assert "worker=1" in browser.driver.current_url
    browser.driver.back()
    eventually(lambda: browser.curve("loss") == [2])
    browser.driver.refresh()
    eventually(lambda: browser.curve("loss") == [2])
    browser.driver.back()
    eventually(lambda: browser.curve("loss") == [1] and browser.text("#worker") == "0")


def test_a_click_on_a_node_shows_that_layers_charts(browser):
    model, optimizer, session = watched(ResidualCNN(4))
    with session:
        train(model, optimizer, session, steps=6, shape=(8, 64))
    reader = dashtrain.read()
    browser.open("model")
    browser.wait_for_text("#layer-table", "stem")
    browser.click_node("− block2")
    eventually(lambda: "+ block2" in browser.nodes())
    browser.click_node("conv2")
    browser.wait_for_text("#layer-table h2", "block1.conv2")
    assert "layer=block1.conv2" in browser.driver.current_url
    assert "Kernel3 × 3" in browser.text("#layer-table")

    ratios = [row["ratio"] for row in rows(reader.tensors(session.id, "updates"), name="block1.conv2.weight")]
    eventually(lambda: browser.curve("layer-ratios") == pytest.approx(ratios, rel=1e-6))
    assert browser.curve("layer-rates") == pytest.approx([0.1] * 6)

    def bars(step):
        counts = reader.histogram(session.id, "gradients", "block1.conv2.weight", step).counts.tolist()
        return lambda: browser.curve("layer-gradients .plot:last-child") == counts

    eventually(bars(5))
    area = browser.plot_area("layer-gradients")
    ActionChains(browser.driver).move_to_element_with_offset(area, -area.size["width"] // 10, 0).pause(
        0.3
    ).click().perform()
    eventually(bars(2))

    browser.pick("layer-search", "block2.norm1")
    browser.wait_for_text("#layer-table h2", "block2.norm1")
    eventually(lambda: "− block2" in browser.nodes())

    def fill():
        return browser.script(
            "return document.getElementById('graph')._cyreg.cy.$('.weights')[0].style('background-color')"
        )

    light = fill()
    browser.click("#theme")
    eventually(lambda: fill() != light)


def test_the_dropdown_holds_few_layers_of_a_large_model_and_finds_all(browser, monkeypatch):
    monkeypatch.setattr("dashtrain.dashboard.pages.model.MAX_OFFERED_LAYERS", 4)
    layers = [*(f"Block{number}.fc" for number in range(30)), "fc"]
    with dashtrain.init() as session:
        for step in (0, 100):
            report_noise(session, step, [f"{layer}.weight" for layer in layers])
    browser.open("model?layer=Block20.fc")
    browser.wait_for_text("#layer-search", "Block20.fc")
    note = "There are more. Type a part of a name to find them."

    def wait_for_options(*texts):
        script = "return [...document.querySelectorAll('.dash-dropdown-option')].map(row => row.textContent)"
        eventually(lambda: browser.script(script) == list(texts))

    def search(text):
        eventually(
            lambda: browser.script("return document.querySelector('.dash-dropdown-search')")
        ).send_keys(text)

    browser.click("#layer-search")
    wait_for_options(*layers[18:22], note)
    # The dropdown moves the focus to the selected option a moment after it opens.
    eventually(lambda: browser.script("return document.activeElement.closest('.dash-dropdown-option')"))
    search("fc")  # The selected layer stays, and a whole name is found however many others contain it.
    wait_for_options(*layers[:4], "Block20.fc", "fc", note)
    search(" block29")
    wait_for_options("Block29.fc")
    browser.click(".dash-dropdown-option", "Block29.fc")
    browser.wait_for_text("#layer-table h2", "Block29.fc")
    browser.wait_for_text("#layer-search", "Block29.fc")
    browser.driver.back()
    browser.wait_for_text("#layer-search", "Block20.fc")


def test_the_usual_labels_fit_into_the_margins_so_that_a_chart_is_drawn_only_once(browser):
    record_layers(lambda step: 3)
    browser.open("model")
    script = """const plot = document.querySelector('#layer-gradients .js-plotly-plot');
        return plot?.querySelector('.xtick') && [plot._fullLayout._size, plot.layout.margin]"""
    used, planned = eventually(lambda: browser.script(script))
    assert {side: used[side] for side in "lrtb"} == pytest.approx(planned, abs=1)


def test_a_drag_zooms_the_whole_page_and_a_click_opens_a_layer(browser):
    with dashtrain.init() as session:
        for step in range(6000):
            session.log(loss=step % 7)
            if step % 500 == 0:
                report_noise(session, step, names=["a.weight", "b.weight"])
    browser.open("overview")
    area = browser.plot_area("loss")
    ActionChains(browser.driver).move_to_element(area).click_and_hold().move_by_offset(30, 0).move_by_offset(
        30, 0
    ).release().perform()
    eventually(lambda: "steps=" in browser.driver.current_url)
    first, last = map(int, browser.driver.current_url.partition("steps=")[2].split("-"))
    eventually(lambda: browser.curve("loss", "x") == list(range(first, last + 1)))
    eventually(lambda: len(browser.curve("ratios")) < 6)
    browser.click("#zoom button")
    eventually(lambda: len(browser.curve("ratios")) == 12)

    browser.duo.find_element("main .filter input").send_keys("b.")
    eventually(lambda: browser.curve("heat") == ["b.weight"])
    ActionChains(browser.driver).move_to_element(browser.plot_area("heat")).pause(0.3).click().perform()
    browser.wait_for_text("#layer-table h2", "bLayer")

    browser.driver.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride",
        {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False},
    )
    for page in ("overview", "model", "system", "workers", "sessions", "help"):
        browser.open(page)
        eventually(lambda: len(browser.text("main")) > 200)
        overflow = (
            "return [...document.querySelectorAll('body, main')].map(e => e.scrollWidth - e.clientWidth)"
        )
        eventually(lambda overflow=overflow: browser.script(overflow) == [0, 0], 10)


def test_findings_are_visible_at_once_and_their_evidence_is_one_click_away(browser):
    record_layers(lambda step: 6 if step >= 100 else 0)
    browser.open("overview")
    browser.wait_for_text("#notices", "Gradients vanish in 4 layers, from fc0 to fc3, since step 100")
    browser.click("#notices a", "Show fc0")
    browser.wait_for_text("#layer-table", "fc0")
    browser.wait_for_text("#layer-findings", "Gradients vanish")
    browser.wait_for_text("#zoom", "Steps 80–200")


def test_a_straggler_is_one_click_from_its_timeline(browser):
    record_team(lambda worker, step: {"forward": 0.1 if worker == 2 else 0.01})
    browser.open("overview")
    browser.wait_for_text("#notices", "Worker 2 holds the others up")
    browser.click("#notices .link")
    browser.wait_for_text("#phases-heading", "Phases of worker 2")
    eventually(lambda: len(browser.curve("timeline", "x")) == 4 * 12)
    assert eventually(lambda: browser.curve("split", "x")) == pytest.approx([10, 10, 100, 10])
    browser.click("#roster .link", "3")
    browser.wait_for_text("#phases-heading", "Phases of worker 3")


def test_the_dropdowns_keep_their_room_beside_a_zoom_in_a_long_language(browser):
    record_scalars(loss=[1.0, 2.0])
    browser.driver.get(f"{browser.url}/setlang/de")
    browser.open("overview?steps=177748-177805")
    browser.wait_for_text("#zoom", "177")
    for width in (900, 1024, 1280):
        browser.driver.set_window_size(width, 800)
        session, worker, overflow = browser.script("""return [
            ...['session', 'worker'].map(id => document.getElementById(id).offsetWidth),
            document.documentElement.scrollWidth - innerWidth]""")
        assert session >= 150 and worker >= 55 and overflow <= 0


def test_keys_that_pile_up_on_a_busy_page_keep_their_order(browser):
    record_scalars(loss=[1.0] * 50)
    browser.open("help")
    browser.wait_for_text("#chart-options", "Smoothing")
    browser.click("#chart-menu summary")
    browser.click("#chart-menu input")
    # Every key arrives before the timers that the previous key has set.
    browser.script("""const type = text => document.execCommand('insertText', false, text);
        setTimeout(() => type('0'));
        type('1');
        queueMicrotask(() => setTimeout(() => type('-20')));""")
    typed = "return document.querySelector('#chart-menu input').value"
    eventually(lambda: len(browser.script(typed)) == 5)
    assert browser.script(typed) == "10-20"
    browser.wait_for_text("#zoom", "Steps 10–20")


def test_the_list_of_checks_stays_open_while_it_changes(browser):
    with dashtrain.init(id="s") as session:
        session.log(loss=1.0, step=0)
        session.flush()
        browser.open("overview")
        browser.click("#checks-summary", "4 of")
        for step in range(1, 30):
            session.log(loss=1 / step, step=step)
        session.flush()
        browser.wait_for_text("#checks-summary", "6 of")
        assert browser.script("return document.querySelector('.checks').open")
