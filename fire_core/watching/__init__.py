"""From cameras to confirmed alerts."""
