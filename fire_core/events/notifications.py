"""Sending one message to one Apprise URL. No error quotes the URL, which holds a password or a token."""

import base64
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import cv2

from fire_core.errors import LookoutError
from fire_core.vision.images import decode_image, encode_image, resize_long_side
from fire_core.webhook import WebhookStatusError

if TYPE_CHECKING:
    from apprise import NotifyBase

_APPLICATION_NAME = "Fire Lookout"
_MAX_TEAMS_IMAGE_BYTES = 18_000  # Teams rejects a message of over 28 KB, and base64 adds a third


def create_service(url: str, label: str = "notify") -> "NotifyBase":
    """Return Apprise's sender for `url`, or raise a LookoutError that starts with `label`."""
    from apprise import Apprise, AppriseAsset  # only users of `notify` pay for its import

    # Without these masks, each message would make its reader's device fetch Apprise's icons from GitHub.
    asset = AppriseAsset(app_id=_APPLICATION_NAME, app_desc=_APPLICATION_NAME, image_url_mask="", image_url_logo="")
    if (service := Apprise.instantiate(url, asset)) is None:
        raise LookoutError(f"{label}: not a valid Apprise URL; docs/events.md has the form for each service")
    return service


def send_notification(url: str, message: Mapping[str, Any], timeout: float) -> None:
    """Send the `title`, `text`, `link` and base64 `snapshot` of `message`, or raise LookoutError."""
    from apprise import Apprise, NotifyFormat, NotifyType
    from apprise.attachment.memory import AttachMemory
    from apprise.plugins.discord import NotifyDiscord
    from apprise.plugins.workflows import NotifyWorkflows

    service, snapshot = create_service(url), base64.b64decode(message.get("snapshot", ""))
    if isinstance(service, NotifyWorkflows) and not service.template:
        service.gen_payload = lambda **_: _build_teams_card(message, snapshot)  # type: ignore[method-assign]
    if isinstance(service, NotifyDiscord):
        service.parse = False  # a camera that is named @everyone mentions nobody; the URL's `ping` still does
    attachment = AttachMemory(snapshot, "alert.jpg", "image/jpeg") if snapshot and service.attachment_support else None
    text = "\n".join(message[key] for key in ("text", "link") if key in message)
    notify_type = NotifyType.FAILURE if message["type"] == "alert" else NotifyType.WARNING
    with Apprise(service).notify(
        text, message["title"], notify_type, NotifyFormat.TEXT, attach=attachment, timeout=timeout
    ) as result:
        if result:
            return
        if status := re.search(r"error=([45]\d\d)", " ".join(map(str, result.logs()))):
            raise WebhookStatusError(int(status[1]), str(service.service_name))
    raise LookoutError(f"{service.service_name} cannot be reached, or refuses the login or the recipient")


def _build_teams_card(message: Mapping[str, Any], jpeg: bytes) -> dict[str, Any]:
    """Return `message` as an Adaptive Card. Apprise's own has no image, and escapes the link so that it is not one."""
    texts = {message["title"]: "Bolder", message["text"]: "Default"}
    # Unlike a TextBlock, a TextRun is not read as Markdown.
    body: list[dict[str, Any]] = [
        {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text, "weight": weight}]}
        for text, weight in texts.items()
    ]
    if jpeg:
        body.append({"type": "Image", "url": f"data:image/jpeg;base64,{base64.b64encode(_shrink_jpeg(jpeg)).decode()}"})
    actions = (
        [{"type": "Action.OpenUrl", "title": "Open the event", "url": message["link"]}] if "link" in message else []
    )
    card = {"type": "AdaptiveCard", "version": "1.4", "body": body, "actions": actions}
    return {
        "type": "message",
        "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}],
    }


def _shrink_jpeg(jpeg: bytes) -> bytes:
    image = decode_image(jpeg, "snapshot")
    for size in (800, 640, 480, 320, 160):
        if len(jpeg) > _MAX_TEAMS_IMAGE_BYTES:
            thumbnail = resize_long_side(image, min(size, max(image.shape[:2])))
            jpeg = encode_image(thumbnail, ".jpg", [cv2.IMWRITE_JPEG_QUALITY, 60])
    return jpeg
