"""What a schedule records and reports while its source changes."""

import json
import shutil
import signal
import sqlite3
from contextlib import closing, contextmanager

import pytest
from filelock import FileLock

from tests.pipelines.processes import BackgroundCommand, read_prefect_runs, start_webhook, wait_until, write_patches


def query_prefect(workspace, query):
    with closing(sqlite3.connect(workspace.root / ".lookout/prefect/prefect.db")) as database:
        return database.execute(query).fetchall()


def create_counts(**counts):
    return {"towers": {"added": 0, "removed": 0, "relabelled": 0, "skipped": 0} | counts}


@pytest.mark.slow
def test_schedule_reports_each_change_of_source_once(workspace, tmp_path):
    source = write_patches(tmp_path / "towers", 40, 0)
    original_images = sorted((source / "images").iterdir())
    workspace.run_lookout("data", "add", source)
    params = workspace.read_params()
    del params["models"]["mtl-fsfdet"]
    (workspace.root / "params.yaml").write_text(json.dumps(params))

    def get_label_path(image):
        return source / "labels" / f"{image.stem}.txt"

    @contextmanager
    def expect_events(*events):
        """Change the source between two runs, then yield the messages that the next run sends."""
        new_messages = []
        with FileLock(workspace.root / ".lookout/lock"):
            message_count = len(messages)
            yield new_messages
        wait_until(lambda: len(messages) >= message_count + len(events) or "failed" in schedule.output, events)
        new_messages += messages[message_count:]
        assert [message["event"] for message in new_messages] == list(events), schedule.output

    command = ("schedule", "--cron", "* * * * * */2", "--retry-seconds", "1")
    with (
        start_webhook() as (url, messages),
        BackgroundCommand(workspace, *command, "--webhook", url, PREFECT_RUNNER_POLL_FREQUENCY="1") as schedule,
    ):
        schedule.wait_for_line("promoted sps-yolov5 v2")
        assert [(message["event"], message["data"]) for message in messages] == [("promoted", create_counts(added=40))]

        with expect_events("refused", "unlabelled_images") as new_messages:
            write_patches(source, 8, 1)
            new_images = sorted(set((source / "images").iterdir()) - set(original_images))
            for image in new_images[:2]:
                get_label_path(image).unlink()
            for image in original_images[:4]:
                image.unlink()
                get_label_path(image).unlink()
            for image in original_images[4:7]:
                get_label_path(image).write_text("1 0.4 0.4 0.3 0.3\n")
        refusal, unlabelled = new_messages
        assert refusal["data"] == create_counts(added=6, removed=4, relabelled=3, skipped=2)
        assert unlabelled["source"] == "towers" and "2 unlabelled images" in unlabelled["text"]

        with expect_events("source_missing"):
            shutil.move(source, tmp_path / "unmounted")
        schedule.wait_for_line("nothing changed, source towers missing", 2)  # the second run sends nothing

        with expect_events("source_recovered", "labels_recovered"):
            shutil.move(tmp_path / "unmounted", source)
            for image in new_images[:2]:
                image.unlink()
        wait_until(
            lambda: any(
                "no new model" in name and state == "COMPLETED" for name, state in read_prefect_runs(workspace)
            ),
            "the run's completion",
        )
        assert schedule.stop(signal.SIGTERM) == 0
    assert len(messages) == 6

    counts_text = "towers: 6 added, 4 removed, 3 relabelled, 2 skipped"
    assert f"Data changes: {counts_text}." in schedule.output
    first_diff, second_diff = sorted(workspace.root.glob(".lookout/data-changes/*Z.json"))
    assert len(json.loads(first_diff.read_bytes())["sources"]["towers"]["added"]) == 40
    diff = json.loads(second_diff.read_bytes())["sources"]["towers"]
    expected_images = {"added": new_images[2:], "removed": original_images[:4], "relabelled": original_images[4:7]}
    for kind, images in expected_images.items():
        assert diff[kind] == [f"images/{image.name}" for image in images]
    assert [problem["file"] for problem in diff["skipped"]] == [f"images/{image.name}" for image in new_images[:2]]
    assert workspace.run_json("data", "diff", "2", "3")["sources"]["towers"] == diff

    tags = workspace.list_mlflow_runs()[0].data.tags
    assert (tags["data_changes"], tags["data_relabelled"]) == (counts_text, "3")
    artifacts = query_prefect(workspace, "SELECT data FROM artifact WHERE key = 'data-changes'")
    assert any(counts_text in data and original_images[0].name in data for (data,) in artifacts)
    summaries = [name.split(" ", 2)[2] for name, state in read_prefect_runs(workspace)[1:] if state == "COMPLETED"]
    decisions = [summary for summary in summaries if not summary.startswith(("nothing changed", "skipped"))]
    assert decisions == ["promoted sps-yolov5 v2", "refused sps-yolov5 v3", "no new model"]
    train_states = query_prefect(workspace, "SELECT state_name FROM task_run WHERE name = 'train@sps-yolov5'")
    assert train_states.count(("Completed",)) == 3 and ("Cached",) in train_states  # the demo's, v2 and v3
