from fire_core.data.inventory import Inventory, diff_inventories
from tests.data.factories import FIRE_LINE, SMOKE_LINE, Project, generate_photo, write_files
from tests.data.test_footage import NOON, build_frames


def merge_inventory(project):
    project.run_merge()
    return Inventory.model_validate_json(Inventory.from_merged(project.root / "merged").model_dump_json())


def test_diff_lists_each_kind_of_change_once(tmp_path):
    project = Project(tmp_path)
    project.add_photos(range(20))
    project.add_photos(range(20, 24), "unchanged")
    old = merge_inventory(project)
    project.add_photos([50])
    project.add_image("a/copy.png", generate_photo(5), SMOKE_LINE)
    project.remove_image("a/p0x.png")
    project.add_image("a/p6x.png", generate_photo(51))
    files = {"p1x.txt": FIRE_LINE, "p3x.txt": FIRE_LINE + SMOKE_LINE, "new.png": generate_photo(52)}
    write_files(tmp_path / "sources/a", files)  # p3x has the same boxes in another order
    (tmp_path / "sources/a/p2x.txt").unlink()
    new = merge_inventory(project)

    diff = diff_inventories(old, new)
    changes = diff.sources["a"]
    assert (changes.added, changes.removed) == (["copy.png", "p50x.png", "p6x.png"], ["p0x.png", "p6x.png"])
    assert [problem.file for problem in changes.skipped] == ["new.png", "p2x.png"] and changes.relabelled == ["p1x.png"]
    assert diff.describe() == "a: 3 added, 2 removed, 1 relabelled, 2 skipped"
    assert new.count_unlabelled() == {"a": 2}
    assert diff_inventories(new, new).sources == {}
    assert diff_inventories(new, old).sources["a"].recovered == ["new.png", "p2x.png"]


def test_diff_covers_footage_frames(tmp_path):
    project = Project(tmp_path)
    project.settings = {"f": {"footage": True}}
    write_files(tmp_path / "sources/f", build_frames(0, "camera", 3))
    old = merge_inventory(project)
    write_files(tmp_path / "sources/f", build_frames(0, "camera", 5) | {f"camera/{NOON}.txt": SMOKE_LINE})
    assert diff_inventories(old, merge_inventory(project)).describe() == "f: 2 added, 1 relabelled"
