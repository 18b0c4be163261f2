"""Merge the sources or, while there are none, generated demo scenes and footage."""

from typing import Any

from fire_core.data.merge import merge_sources
from fire_core.data.source import SourceSettings
from fire_core.data.synthetic import DemoSettings, write_demo, write_demo_footage
from fire_core.logs import log_message
from pipelines.workspace import layout

DEMO_FOOTAGE = layout.MERGED / "demo-footage"  # outside layout.DEMO, in which every image is a labelled still


def run(plan: dict[str, Any]) -> None:
    layout.DEMO.mkdir(exist_ok=True)
    # With DVC's cache.type set to symlink, every file of a copy is a link into the cache.
    sources = {
        name: (layout.SOURCES / name, SourceSettings(**tree | {"follow_links": True}))
        for name, tree in plan["sources"].items()
    }
    if plan["demo"]:
        log_message("Generating demo scenes")
        settings = DemoSettings(**plan["demo"]["settings"])
        write_demo(layout.DEMO, settings)
        sources = {layout.DEMO.name: (layout.DEMO, SourceSettings())}
        if settings.views:
            write_demo_footage(DEMO_FOOTAGE, settings)
            sources[DEMO_FOOTAGE.name] = DEMO_FOOTAGE, SourceSettings(footage=True, negatives=True)
    log_message(f"Merging {', '.join(sources)}")
    merge_sources(sources, layout.MERGED, layout.CACHE)
