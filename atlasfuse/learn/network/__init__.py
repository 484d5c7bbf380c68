"""A small U-Net: planned from the atlases, trained with PyTorch, and applied without it."""

from atlasfuse.learn.network.model import Model, Plan
from atlasfuse.learn.network.planning import plan
from atlasfuse.learn.network.prediction import predict
from atlasfuse.learn.network.prior import Prior
from atlasfuse.learn.network.scans import Scan
from atlasfuse.learn.network.training import can_train, train

__all__ = ["Model", "Plan", "Prior", "Scan", "can_train", "plan", "predict", "train"]
