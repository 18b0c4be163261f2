"""The console, in a real browser."""

# ruff: noqa: F811

import csv
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from fire_core.events.schema import Watcher
from tests.console.conftest import BOX, TOKEN
from tests.serving.browser import browser, page  # noqa: F401

MARKUP = '<img src=x onerror="alert(1)"> a/b&c'
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
COUNT_ALARMS = """
window.alarmCount = 0;
const start = OscillatorNode.prototype.start;
OscillatorNode.prototype.start = function () { window.alarmCount++; start.call(this); };
"""
READ_CENTER_PIXEL = "canvas => canvas.getContext('2d').getImageData(canvas.width / 2, canvas.height / 2, 1, 1).data[0]"


def wait_for_event(page, camera):
    expect(page.locator("#event-title")).to_have_text(camera)
    expect(page.locator("#actions")).to_have_js_property("inert", False)


def test_event_appears_with_a_sound_and_is_reviewed_by_keyboard(page, console):
    page.add_init_script(COUNT_ALARMS)
    page.goto(console.url)
    expect(page.get_by_text("No camera is being watched")).to_be_visible()
    page.keyboard.press("j")
    expect(page.locator("#sound")).to_have_text("Sound on")

    console.add_event("a", MARKUP)
    wait_for_event(page, MARKUP)
    assert page.evaluate("alarmCount") >= 1 and page.title().startswith("(1)")
    expect(page.locator("#before")).to_have_text("10 min before")
    expect(page.locator("#loop-caption")).to_contain_text("1 min after")
    assert page.locator("#before canvas").evaluate(READ_CENTER_PIXEL) < 60
    assert page.locator("#after canvas").evaluate(READ_CENTER_PIXEL) > 220
    assert page.locator("#loop-frame").bounding_box()["width"] > 3 * 640  # a close-up

    console.add_event("b", "south")
    expect(page.get_by_role("heading", name="2 open events")).to_be_visible()
    wait_for_event(page, MARKUP)  # a new event does not replace the one under the user's keys
    page.keyboard.press("a")
    expect(page.locator("#acknowledged-events li")).to_have_count(1)
    page.get_by_label("Note").press_sequentially("<b>fax")
    page.keyboard.press("Enter")
    page.keyboard.press("x")
    wait_for_event(page, "south")
    assert (console.store.get_event("a").verdict, console.store.get_event("a").note) == ("false", "<b>fax")
    assert console.store.get_event("b").is_open

    for state in ("Seen", "Open"):
        page.keyboard.press("u")
        wait_for_event(page, MARKUP)
        expect(page.locator("#event-state")).to_have_text(state)
    assert console.store.count_open_events() == 2


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_notification_link_opens_on_a_phone_with_a_token(page, token_console):
    token_console.add_camera("north")
    token_console.add_event("a", "a-camera-with-a-long-name-" * 3)
    token_console.add_event("b")
    page.goto(f"{token_console.url}/#event=a")
    page.get_by_label("needs its token").fill("guess")
    page.get_by_role("button", name="Unlock").tap()
    expect(page.get_by_text("That token is wrong.")).to_be_visible()
    page.get_by_label("needs its token").fill(TOKEN)
    page.get_by_role("button", name="Unlock").tap()
    wait_for_event(page, "a-camera-with-a-long-name-" * 3)
    for button in page.locator("#actions button").all():
        expect(button).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]

    page.get_by_role("button", name="Fire", exact=True).tap()
    expect(page.locator("#event-state")).to_have_text("Fire")
    expect(page.locator("#fire-events li")).to_have_count(1)
    page.get_by_role("button", name="Mute this place").tap()
    page.get_by_role("button", name="Mute", exact=True).tap()
    expect(page.locator("#mutes-count")).to_have_text("1")
    (mute,) = token_console.store.list_mutes()
    assert mute.box[0] < BOX[0] / 640 and mute.box[3] > BOX[3] / 480
    assert mute.expiry_time - mute.created_time == 3600

    page.goto(f"{token_console.url}/#event=missing")
    page.reload()  # the token is remembered
    expect(page.get_by_text("It is not in the store")).to_be_visible()
    page.get_by_label("Settings", exact=True).tap()
    page.get_by_role("button", name="Forget the token").tap()
    expect(page.get_by_label("needs its token")).to_be_visible()


def test_mute_is_drawn_and_lifted_and_outages_are_shown(page, console):
    console.add_camera(MARKUP, "frozen")
    page.goto(f"{console.url}/#page=cameras")
    expect(page.locator("#camera-warning")).to_have_text(f"Frozen: {MARKUP}")
    page.get_by_role("button", name="Mute a place on").click()
    expect(page.locator("#mute-canvas img")).to_be_visible()
    bounds = page.locator("#mute-canvas img").bounding_box()
    for (x, y), finish_step in (((0.75, 0.5), page.mouse.down), ((0.25, 0.1), page.mouse.up)):
        page.mouse.move(bounds["x"] + x * bounds["width"], bounds["y"] + y * bounds["height"])
        finish_step()
    page.get_by_label("Duration").select_option("Until lifted")
    page.get_by_label("Reason").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("#cameras rect.muted")).to_have_count(1)
    (mute,) = console.store.list_mutes()
    assert (mute.camera, mute.box, mute.expiry_time) == (MARKUP, pytest.approx([0.25, 0.1, 0.75, 0.5], abs=0.01), None)
    page.get_by_role("link", name="Mutes").click()
    expect(page.locator("#mutes p").first).to_have_text(MARKUP)
    page.get_by_role("button", name="Lift the mute").click()
    expect(page.get_by_text("Nothing is muted")).to_be_visible()

    with console.store.begin_transaction(write=True) as session:
        session.execute(update(Watcher).values(report_time=time.time() - 60))
    expect(page.locator("#outage")).to_contain_text("The watcher on tower has not responded")
    page.route("**/api/status", lambda route: None)  # a connection that hangs instead of failing
    expect(page.locator("#outage")).to_contain_text("No connection to the console")
    page.unroute("**/api/status")
    expect(page.locator("#connection")).to_have_text("Online")
    page.get_by_role("link", name="Cameras").click()
    page.get_by_role("button", name="Remove from the list").click()
    expect(page.locator("#outage")).to_be_hidden()
    assert not console.store.list_cameras()


@pytest.mark.slow
@pytest.mark.parametrize("page", [{"timezone_id": "America/Los_Angeles"}], indirect=True)
def test_history_filters_by_camera_verdict_and_local_date(page, console):
    def get_unix_time(day, hour, minute):  # 1 November 2026 has 25 hours there
        return datetime(2026, 11, day, hour, minute, tzinfo=ZoneInfo("America/Los_Angeles")).timestamp()

    for event_id, camera, start in (
        ("first", "north", get_unix_time(1, 0, 0)),
        ("last", "north", get_unix_time(1, 23, 59)),
        ("next-day", "north", get_unix_time(2, 0, 0)),
        ("other-camera", "south", get_unix_time(1, 12, 0)),
    ):
        console.add_camera(camera)
        console.add_event(event_id, camera, start, has_frames=False)
    console.store.review_event("last", "expected", MARKUP)
    page.goto(f"{console.url}/#page=history")
    rows, filters = page.locator("#history-events li"), page.locator("#filters")
    expect(rows).to_have_count(4)
    for label in ("From", "To"):
        filters.get_by_label(label).fill("2026-11-01")
    expect(rows).to_have_count(3)
    filters.get_by_label("Camera").select_option("north")
    expect(rows).to_have_count(2)
    filters.get_by_label("Verdict").select_option("expected")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text(MARKUP)
    with page.expect_download() as download:
        page.get_by_role("button", name="CSV").click()
    assert [row["id"] for row in csv.DictReader(download.value.path().read_text().splitlines())] == ["last"]
