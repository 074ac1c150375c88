"""Train an unmodified torchvision detector on bright squares, and score its average precision.

python examples/detector.py [EPOCHS]

Needs torchmetrics and pycocotools.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FasterRCNN, faster_rcnn
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import truestep as ts


def sample():
    """Return an image with a red or green square, and its target. One in eight has no square."""
    image = 0.2 * torch.rand(3, 48, 48)
    corners = torch.randint(0, 32, (int(torch.rand(()) > 1 / 8), 2))
    labels = torch.randint(1, 3, (len(corners),))
    for (x, y), label in zip(corners, labels, strict=True):
        image[label - 1, y : y + 16, x : x + 16] = 1
    return image, {"boxes": torch.cat([corners, corners + 16], 1).float(), "labels": labels}


def loader(count):
    samples = [sample() for _ in range(count)]
    return DataLoader(samples, 8, shuffle=True, collate_fn=lambda s: list(zip(*s, strict=True)))


def small_detector():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 16, 5, 1, 2), nn.ReLU())
    backbone.out_channels = 16
    return FasterRCNN(
        backbone,
        min_size=48,
        max_size=48,
        rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)),
        rpn_post_nms_top_n_train=16,
        rpn_post_nms_top_n_test=8,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 1),
        box_head=faster_rcnn.TwoMLPHead(16 * 9, 32),
        box_predictor=faster_rcnn.FastRCNNPredictor(32, 3),
    )


def main(epochs=4):
    torch.manual_seed(0)
    network = small_detector()
    trainer = ts.create_trainer(
        network,
        # In training the detector returns a dict of losses. The trainer adds and logs them.
        ts.Objective(lambda network, batch: network(*batch), count="samples"),
        torch.optim.AdamW(network.parameters(), 0.005),
        {"map": MeanAveragePrecision()},
        eval_step=lambda network, batch: (network(batch[0]), list(batch[1])),
    )
    trainer.train(int(epochs), loader(128), callbacks=[ts.ProgressBar()])
    print(f"average precision {trainer.eval(loader(32))['map_50']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
