"""The promotion log: an append-only file that records which version is the champion, which were, and what is blocked.

MLflow's alias and tags, and the link models/champion, mirror it. Reading it needs no MLflow.
"""

import uuid
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from fire_core.errors import LookoutError
from pipelines.workspace import layout
from pipelines.workspace.files import write_text

LOG_FILE = layout.PROMOTION_LOG

PromotionKind = Literal["gate", "override", "rollback", "carried over", "removed"]


class ComponentOrigin(BaseModel):
    """Identifies a component by digests, which stay valid after an upgrade and in another registry."""

    weights: str
    training: str = ""  # the digest of data_hash, the recipe and parent_weights
    data_hash: str = ""
    parent_weights: str = ""

    def is_same_model(self, other: ComponentOrigin) -> bool:
        """Return whether both have the same weights, or were trained from the same inputs."""
        return self.weights == other.weights or self.training == other.training != ""


class Block(ComponentOrigin):
    """A component that was removed by hand, which the gate must not promote again."""

    cause: Literal["rolled back", "replaced by hand"]
    version: int | None = None
    covers_recipe: bool = False  # whether it also applies to the same recipe on similar data


class PromotionRecord(BaseModel):
    """One change of champion."""

    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    time: str = Field(default_factory=lambda: datetime.now().astimezone().isoformat(timespec="milliseconds"))
    how: PromotionKind
    reason: str
    version: int | None = None  # None if the alias was removed
    name: str = "none"
    source_uri: str = ""  # of the version in MLflow; a number is unique only within one registry
    demo: bool = False
    components: dict[str, ComponentOrigin] = {}
    replaced: int | None = None  # the previous champion
    predecessors: list[int] = []  # what successive rollbacks restore, from last to first
    passed_over: int = 0  # the gate must not promote versions up to this one
    blocks: list[Block] = []  # those that this change added

    @property
    def short_time(self) -> str:
        return self.time[:16].replace("T", " ")

    @property
    def predecessor(self) -> int | None:
        return self.predecessors[-1] if self.predecessors else None


class AliasRecord(BaseModel):
    """The version that MLflow's alias was last known to name. Any other value was set outside this workspace."""

    alias: int | None
    source_uri: str = ""


_LINE = TypeAdapter[PromotionRecord | AliasRecord](PromotionRecord | AliasRecord)


@dataclass
class PromotionLog:
    """The log's entries, and the state that results from them. Hold the champion lock from `load` to `save`."""

    entries: list[PromotionRecord | AliasRecord] = field(default_factory=list)
    saved_count: int = 0

    @classmethod
    def load(cls) -> Self:
        """Read LOG_FILE, which is empty if it does not exist."""
        lines = LOG_FILE.read_bytes().splitlines() if LOG_FILE.exists() else []
        try:
            entries = [_LINE.validate_json(line) for line in lines if line.strip()]
        except ValidationError as error:
            raise LookoutError(f"{LOG_FILE}: invalid entry; move the file away to rebuild it from MLflow") from error
        return cls(entries, len(entries))

    def save(self) -> None:
        """Append the new entries to LOG_FILE. The file is replaced atomically, so a kill leaves no partial line."""
        if lines := [entry.model_dump_json() + "\n" for entry in self.entries[self.saved_count :]]:
            write_text(LOG_FILE, (LOG_FILE.read_text(encoding="utf-8") if LOG_FILE.exists() else "") + "".join(lines))
            self.saved_count = len(self.entries)

    @property
    def records(self) -> list[PromotionRecord]:
        return [entry for entry in self.entries if isinstance(entry, PromotionRecord)]

    @property
    def champion(self) -> PromotionRecord | None:
        records = self.records
        return records[-1] if records and records[-1].version else None

    @property
    def champion_version(self) -> int | None:
        return self.champion.version if self.champion else None

    @property
    def last_alias(self) -> AliasRecord:
        aliases = (entry for entry in reversed(self.entries) if isinstance(entry, AliasRecord))
        return next(aliases, AliasRecord(alias=None))

    @property
    def blocks(self) -> list[Block]:
        """The blocks in force. A model that becomes the champion again is no longer blocked."""
        blocks: list[Block] = []
        for record in self.records:
            blocks = [block for block in blocks if not any(map(block.is_same_model, record.components.values()))]
            blocks += [block for block in record.blocks if block not in blocks]
        return blocks

    def find_record(self, version: int | None) -> PromotionRecord | None:
        """Return the latest record that made `version` the champion."""
        return next((record for record in reversed(self.records) if record.version == version), None)

    def was_rolled_back(self, weights_digest: str) -> bool:
        """Return whether a rollback removed the component with these weights."""
        return any(block.weights == weights_digest and block.cause == "rolled back" for block in self.blocks)

    def add_promotion(self, record: PromotionRecord, newest_version: int) -> PromotionRecord:
        """Add `record` with the predecessors and blocks that follow from replacing the current champion."""
        replaced = self.champion
        if record.how == "carried over":  # version numbers of the previous registry no longer apply
            record.blocks = self.blocks
        elif replaced:
            record.replaced = replaced.version
            record.predecessors = self._list_predecessors(record, replaced)
        if record.how in ("override", "rollback"):
            record.passed_over = newest_version
            record.blocks = _create_blocks(record, replaced) if replaced else []
        self.entries.append(record)
        return record

    def format_history(self) -> tuple[list[str], list[list[str]]]:
        """Return a header and a row for each change of champion, newest first."""
        rows = [[record.short_time, record.name, record.how, record.reason] for record in self.records]
        return ["time", "champion", "how", "reason"], rows[::-1]

    def _list_predecessors(self, record: PromotionRecord, replaced: PromotionRecord) -> list[int]:
        """List each version once. A rollback only shortens the list, so successive rollbacks terminate."""
        versions = replaced.predecessors
        if record.how == "rollback" and record.version in versions:
            versions = versions[: versions.index(record.version)]
        elif replaced.version:
            versions = [*versions, replaced.version]
        # A rollback must never replace a real model with a demo.
        is_demo = {earlier.version: earlier.demo for earlier in self.records}
        return [number for number in versions if number != record.version and (record.demo or not is_demo.get(number))]


def _create_blocks(record: PromotionRecord, replaced: PromotionRecord) -> list[Block]:
    """Block the components of `replaced` that `record` does not keep. Returning to an older one blocks the recipe."""
    kept_weights = {component.weights for component in record.components.values()}
    return [
        Block(
            **component.model_dump(),
            cause="rolled back" if record.how == "rollback" else "replaced by hand",
            version=replaced.version,
            covers_recipe=record.how == "rollback" or (record.version or 0) < (replaced.version or 0),
        )
        for component in replaced.components.values()
        if component.weights not in kept_weights
    ]
