"""The workspace's drift history, which `lookout serve` and `lookout watch` write."""

from fire_core.drift import DATABASE_FILE, CameraDrift, DriftMonitor, assess_database, get_training_summary
from fire_core.inference.bundle import Bundle
from pipelines.workspace import layout

MONITORING_DIRECTORY = layout.STATE / "monitoring"


def open_drift_monitor() -> DriftMonitor:
    """Return a monitor that stores its samples in the workspace, or in memory outside a workspace."""
    is_workspace = layout.STATE.is_dir() or layout.CHAMPION.exists()
    return DriftMonitor((MONITORING_DIRECTORY / DATABASE_FILE).absolute() if is_workspace else None)


def assess_cameras() -> list[CameraDrift]:
    """Compare each camera with its own history and with the champion's training images."""
    database = MONITORING_DIRECTORY / DATABASE_FILE
    if not database.exists():
        return []
    training_summary = get_training_summary(Bundle.open(layout.CHAMPION).info) if layout.CHAMPION.exists() else {}
    return assess_database(database, training_summary)
