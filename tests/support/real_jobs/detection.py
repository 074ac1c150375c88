"""A detector of torchvision's, whose batches are lists."""

import torch
from torch import nn

from support.real_jobs.base import RealJob


def detector_network():
    """It samples every anchor and proposal, so that its loss is the same in every pass."""
    from torchvision.models.detection import FasterRCNN, faster_rcnn
    from torchvision.models.detection.rpn import AnchorGenerator
    from torchvision.ops import MultiScaleRoIAlign

    backbone = nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    return FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=faster_rcnn.FastRCNNPredictor(8, 3),
    )


def as_lists(samples):
    return tuple(map(list, zip(*samples, strict=True)))


def detector():
    samples = []
    for boxes in (0, 5, 2, 1, 3, 0, 2, 1):
        corners = torch.rand(boxes, 2) * 14
        target = {
            "boxes": torch.cat([corners, corners + 16], 1),
            "labels": torch.ones(boxes).long(),
        }
        samples.append((torch.rand(3, 32, 32), target))

    def by_hand(network, batch):
        return sum(network(*batch).values())

    by_images = {"loss_weight": lambda batch: len(batch[0])}
    return RealJob(detector_network(), samples, by_hand, None, as_lists, by_images, by_sample=True)
