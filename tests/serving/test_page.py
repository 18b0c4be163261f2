"""The upload page, in a real browser."""

# ruff: noqa: F811

import io
from itertools import combinations

import numpy as np
import PIL.Image
import pytest
from playwright.sync_api import expect

from tests.serving.browser import browser, page  # noqa: F401
from tests.serving.fake_model import draw_scene, encode_image, encode_rotated_image


def build_upload(content, name="tower.png"):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def test_a_dropped_photo_gets_boxes_and_a_mask_that_the_controls_change(page, service, promote_version):
    page.goto(service.url)
    expect(page.get_by_text("Serving fake v1")).to_be_visible()
    dropped = page.evaluate_handle(
        "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], '<i>a')); return d }",
        list(encode_image(draw_scene())),
    )
    page.dispatch_event("#stage", "drop", {"dataTransfer": dropped})
    expect(page.get_by_role("status")).to_contain_text("Found smoke (2) and fire (1)")
    expect(page.get_by_role("status")).to_contain_text("Answered by fake v1")
    expect(page.get_by_role("status")).to_contain_text("<i>a, 512")
    expect(page.locator("#masks path")).to_be_visible()

    for threshold in ("0.8", "0.99", "0.01"):
        for label in ("Smoke threshold", "Fire threshold"):
            page.get_by_label(label).fill(threshold)
        served = service.detect(encode_image(draw_scene()), threshold=threshold).json()["detections"]
        expect(page.locator("#boxes rect")).to_have_count(len(served))
        expect(page.locator("#found data")).to_have_text([f"{detection['score']:.2f}" for detection in served])
    page.get_by_role("button", name="own thresholds").click()
    expect(page.get_by_role("listitem")).to_have_count(3)
    page.get_by_label("Show the mask").uncheck()
    expect(page.locator("#masks path")).to_have_count(0)

    promote_version(2)
    with page.expect_response(lambda response: response.url.endswith("/detect")):
        page.get_by_label("Look in tiles").check()
    expect(page.get_by_role("status")).to_contain_text("Answered by fake v2")
    expect(page.get_by_label("Show the mask")).to_be_disabled()

    page.set_input_files("#file", build_upload(b"words", "notes.txt"))
    expect(page.get_by_role("status")).to_contain_text("Not a readable")
    expect(page.get_by_role("status")).to_contain_text("notes.txt")
    expect(page.locator("#boxes rect")).to_have_count(0)


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "TIFF"])
def test_boxes_align_with_rotated_image_on_narrow_screen(page, service, image_format):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(service.url)
    page.set_input_files("#file", build_upload(encode_rotated_image(draw_scene(), image_format), "long-name-" * 12))
    fire = page.locator("#boxes rect.fire")
    expect(fire).to_be_visible()
    box, photo = fire.bounding_box(), page.locator("#photo").bounding_box()
    red, green, blue = np.asarray(PIL.Image.open(io.BytesIO(page.screenshot())).convert("RGB")).transpose(2, 0, 1)
    rows, columns = np.nonzero(((red > 220) & (green < 40) & (blue < 40))[: int(photo["y"] + photo["height"])])
    centre = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    assert (columns.mean(), rows.mean()) == pytest.approx(centre, abs=3)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_page_works_with_token_and_keyboard_only(page, token_service):
    page.on("filechooser", lambda chooser: chooser.set_files(build_upload(encode_image(draw_scene()))))
    page.goto(token_service.url)
    expect(page.get_by_label("needs its token")).to_be_focused()
    page.keyboard.type("guess\n")
    expect(page.get_by_role("alert")).to_have_text("That token is wrong.")
    page.keyboard.type(f"{token_service.token}\n")
    expect(page.get_by_role("button", name="Choose photos")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("listitem")).to_have_count(3)
    for key in ("Tab", "End") * 2:
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_contain_text("No smoke or fire found")
    assert token_service.token not in page.url


def test_first_step_of_a_slider_changes_only_its_own_class(page, service):
    page.goto(service.url)
    image = draw_scene()
    image.paste((177, 177, 177), (200, 200, 250, 250))  # smoke at 0.45, between the two classes' thresholds
    page.set_input_files("#file", build_upload(encode_image(image)))
    expect(page.locator("#boxes rect")).to_have_count(3)
    for label in ("Fire threshold", "Smoke threshold"):
        page.get_by_label(label).press("ArrowRight")
        assert page.locator("#boxes rect").count() == 3
    page.get_by_label("Smoke threshold").fill("0.41")
    expect(page.locator("#boxes rect")).to_have_count(4)


def test_tiled_page_shows_the_boxes_of_a_tiled_request(page, service):
    page.goto(service.url)
    image = PIL.Image.new("RGB", (128, 128), (30, 30, 30))
    image.paste((190, 190, 190), (32, 32, 96, 96))  # smoke at 0.55, below the threshold for tiles alone
    page.set_input_files("#file", build_upload(encode_image(image)))
    expect(page.get_by_role("status")).to_contain_text("Found smoke")
    page.check("#tiled")
    expect(page.get_by_role("status")).to_contain_text("below the smoke threshold of 0.60")
    assert service.detect(encode_image(image), tiled="true").json()["detections"] == []


def test_empty_result_is_on_a_phones_screen_and_its_candidate_is_zoomed_at_full_resolution(page, service):
    page.set_viewport_size({"width": 390, "height": 660})
    page.goto(service.url)
    image = PIL.Image.new("RGB", (2816, 2112), (30, 30, 30))
    image.paste((177, 177, 177), (1100, 1100, 1350, 1350))
    page.set_input_files("#file", build_upload(encode_image(image, "JPEG")))
    expect(page.get_by_text("No smoke or fire found").first).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("status")).to_contain_text("below the smoke threshold of 0.50")
    page.get_by_role("button", name="Lower the threshold").click()
    expect(page.locator("#boxes rect")).to_be_in_viewport(ratio=0.99)
    assert page.locator("#photo").bounding_box()["width"] > 2 * 390
    assert page.evaluate("photo.naturalWidth") == 2816
    page.get_by_role("button", name="Fit").click()
    assert page.locator("#photo").bounding_box()["width"] < 390


def test_every_file_gets_its_own_result_or_reason(page, service):
    page.goto(service.url)
    page.set_input_files("#file", build_upload(encode_image(draw_scene())))
    status = page.get_by_role("status")
    expect(status).to_contain_text("Found smoke")

    pending_routes = []
    page.route("**/detect", lambda route: pending_routes.append(route))
    with page.expect_request("**/detect"):
        page.set_input_files("#file", [build_upload(b"x", f"{index}.png") for index in range(22)])
    expect(status).to_have_text("Analysing… Lower the threshold and show it 0.png")
    expect(page.locator("#picture")).to_be_hidden()
    expect(page.get_by_role("alert")).to_contain_text("2 of 22 were not analysed: 20.png, 21.png")
    expect(page.locator("#files li")).to_have_count(20)

    for handler, reason in (
        (lambda route: route.fulfill(status=413, body="<h1>proxy</h1>"), "refused with HTTP status 413"),
        (lambda route: route.abort("connectionreset"), "The service is running, but the upload was refused"),
    ):
        page.route("**/detect", handler)
        page.set_input_files("#file", build_upload(b"x"))
        expect(status).to_contain_text(reason)
    page.context.set_offline(True)
    page.set_input_files("#file", build_upload(b"x"))
    expect(status).to_contain_text("cannot be reached")


def test_box_labels_do_not_overlap(page, service):
    page.set_viewport_size({"width": 390, "height": 760})
    page.goto(service.url)
    page.set_input_files("#file", build_upload(encode_image(PIL.Image.new("RGB", (512, 384), "white"))))
    expect(page.get_by_role("listitem")).to_have_count(48)
    tags = [tag.bounding_box() for tag in page.locator("#tags span:visible").all()]
    assert len(tags) > 24
    for first, second in combinations(tags, 2):
        assert abs(first["x"] - second["x"]) >= first["width"] or abs(first["y"] - second["y"]) >= first["height"]
