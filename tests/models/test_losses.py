import math

import pytest
import torch

from fire_core.losses.anchor_based import compute_anchor_based_loss
from fire_core.losses.anchor_free import assign_cells, compute_anchor_free_loss
from fire_core.losses.criterion import compute_segmentation_loss
from fire_core.losses.targets import Targets, compute_ciou, compute_iou
from fire_core.models.layers.heads import AnchorFreeHead, AnchorHead, compute_cell_centres

HEADS = {"anchor-free": AnchorFreeHead([4] * 3, 4, 4), "anchor-based": AnchorHead([4] * 3)}


def make_targets(boxes, class_ids, padding=0, labelled=(True, True)):
    xyxy = torch.tensor([*boxes, *[[5, 5, 40, 40]] * padding], dtype=torch.float32)[None]
    is_valid = torch.arange(xyxy.shape[1])[None] < len(boxes)
    has_label = torch.tensor(labelled).view(1, 2, 1, 1).expand(1, 2, 8, 8)
    return Targets(xyxy, torch.tensor([[*class_ids, *[0] * padding]]), is_valid, has_label, None, None)


def make_levels(head):
    with torch.no_grad():
        maps = head([torch.zeros(1, 4, side, side) for side in (8, 4, 2)])
    return [level.requires_grad_() for level in maps]


def compute_total_loss(head, levels, targets):
    if isinstance(head, AnchorHead):
        return sum(compute_anchor_based_loss(levels, targets, head.anchors_wh).values())
    return sum(compute_anchor_free_loss(levels, targets).values())


def test_ciou_matches_worked_example():
    aspect_penalty = 4 / math.pi**2 * (math.atan(2) - math.atan(0.5)) ** 2
    expected = 4 / 12 - 2 / 32 - aspect_penalty**2 / (1 - 4 / 12 + aspect_penalty)
    assert compute_ciou(torch.tensor([0.0, 0, 4, 2]), torch.tensor([0.0, 0, 2, 4])) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_assignment_equals_a_loop_over_boxes(seed):
    torch.manual_seed(seed)
    centres, _ = compute_cell_centres([torch.empty(1, 1, side, side) for side in (8, 4, 2)])
    xyxy = torch.cat([centres - 20 * torch.rand(84, 2), centres + 20 * torch.rand(84, 2)], 1)
    logits = torch.randn(84, 2)
    targets = make_targets([[1, 1, 41, 41], [9, 9, 50, 45], [30, 2, 63, 23]], [0, 1, 0], padding=2)

    assignments = {}
    for box, (ground_truth, class_id) in enumerate(zip(targets.xyxy[0, :3], targets.class_ids[0], strict=False)):
        inside = [
            cell
            for cell in range(84)
            if (ground_truth[:2] < centres[cell]).all() and (centres[cell] < ground_truth[2:]).all()
        ]
        ranked = [
            (
                logits[c, class_id].sigmoid() ** 0.5 * compute_iou(ground_truth, xyxy[c]) ** 6,
                compute_iou(ground_truth, xyxy[c]),
                c,
            )
            for c in inside
        ]
        for alignment, iou, cell in sorted(ranked, reverse=True)[:10]:
            assignments[cell] = max(assignments.get(cell, (0,)), (iou, alignment, box))
    expected = torch.zeros(5, 84)
    for cell, (_, alignment, box) in assignments.items():
        box_assignments = [assignment for assignment in assignments.values() if assignment[2] == box]
        expected[box, cell] = (
            alignment
            / max(assignment[1] for assignment in box_assignments)
            * max(assignment[0] for assignment in box_assignments)
        )

    cells, quality = assign_cells(xyxy[None], logits[None], centres, targets)
    torch.testing.assert_close(torch.zeros(5, 84).scatter_add(1, cells[0], quality[0]), expected)


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("box", [[10, 14, 50, 40], [13, 13, 19, 18]], ids=["large", "between-cell-centres"])
def test_minimising_the_loss_recovers_the_ground_truth_box(head, box):
    levels, targets = make_levels(head), make_targets([box], [1], padding=1)
    optimizer = torch.optim.Adam(levels, 0.15, betas=(0.8, 0.9), eps=1e-12)
    for _ in range(120):
        optimizer.zero_grad()
        compute_total_loss(head, levels, targets).backward()
        optimizer.step()
    boxes, scores = (tensor[0] for tensor in head.decode(levels))
    best = scores[:, 1].argmax()
    assert compute_iou(boxes[best], targets.xyxy[0, 0]) > 0.55
    assert scores[best, 1] > 0.4 > scores[:, 0].max()


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_padding_does_not_change_the_loss(head):
    levels = make_levels(head)
    plain, padded = (
        compute_total_loss(head, levels, make_targets([[10, 14, 50, 40]], [1], padding)) for padding in (0, 3)
    )
    torch.testing.assert_close(plain, padded)


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_an_unlabelled_class_is_not_learnt_as_background(head):
    levels = make_levels(head)
    with torch.no_grad():  # every cell predicts fire with high confidence
        for level in levels:
            fields = level.unflatten(1, (3, 7)) if isinstance(head, AnchorHead) else level[:, None]
            fields[:, :, -3:] = torch.tensor([5.0, -15, 5]).view(3, 1, 1)
    all_labelled, smoke_only = (
        compute_total_loss(head, levels, make_targets([], [], 1, (True, fire))) for fire in (True, False)
    )
    assert smoke_only < 1e-4 * all_labelled


def test_pixels_without_a_mask_get_no_gradient():
    logits = torch.zeros(2, 2, 4, 4, requires_grad=True)
    has_label = torch.zeros(2, 2, 4, 4, dtype=torch.bool)
    has_label[0, 0] = True
    loss = compute_segmentation_loss(logits, torch.ones_like(has_label), has_label)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2) + (1 - 17 / 25) / 2)
    assert (logits.grad[has_label] < 0).all()
    assert (logits.grad[~has_label] == 0).all()
