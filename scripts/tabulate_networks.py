"""Writes tests/data/networks.json.xz: the tensors of networks, as their own libraries build them.

    pip install torch torchvision ultralytics yolov5
    python scripts/tabulate_networks.py

The tests compare shape inference and architecture detection with this table.
"""

import itertools
import json
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torchvision
import yolov5.models.yolo as v5
from ultralytics.nn import tasks

from gpuweights.architectures.registry import ARCHITECTURES

TABLE_PATH = Path(__file__).parents[1] / "tests" / "data" / "networks.json.xz"
CLASS_COUNTS = itertools.cycle((1, 3, 27, 80, 150, 601, 7))
MODELS = {
    "detect": ("", tasks.DetectionModel),
    "segment": ("-seg", tasks.SegmentationModel),
    "classify": ("-cls", tasks.ClassificationModel),
    "pose": ("-pose", tasks.PoseModel),
}
# Similar models, which must not be detected as any of the above.
SIMILAR_MODELS = (
    *("yolov8n-obb", "yolo11s-obb", "yolov8s-p2", "yolov8n-ghost", "yolov8s-worldv2", "yolov5s"),
    *("yolov5n-p6", "yolov3-tiny", "yolov6n", "yolov9t", "yolov10n", "yolo12n", "yolo12n-cls"),
    *("yolo26n", "yolo26s-seg", "yolo26n-pose"),
)
SIMILAR_V5_MODELS = ("yolov5-p2", "yolov5-p7", "yolov5-p34", "yolov5s-ghost", "yolov5s-transformer")


def make_entry(name: str, model: Any, **expected: Any) -> dict[str, Any]:
    shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
    return {"name": name, "truth": expected or None, "shapes": shapes}


def iter_original_v5_entries(size: str) -> Iterator[dict[str, Any]]:
    directory = Path(v5.__file__).parent
    files = {
        ("detect", False): f"yolov5{size}",
        ("detect", True): f"hub/yolov5{size}6",
        ("segment", False): f"segment/yolov5{size}-seg",
        ("classify", False): f"yolov5{size}",
    }
    for (task, p6), file in files.items():
        classes = next(CLASS_COUNTS)
        model = v5.DetectionModel(directory / f"{file}.yaml", nc=classes)
        if task == "classify":
            model = v5.ClassificationModel(model=model, nc=classes)
        expected = {"family": "yolov5", "size": size, "task": task, "p6": p6, "classes": classes}
        yield make_entry(f"{Path(file).name}-{task}", model, **expected)


def iter_entries() -> Iterator[dict[str, Any]]:
    for architecture in ARCHITECTURES.values():
        if architecture.family in ("lenet5", "mlp"):  # These are not in torchvision.
            continue
        classes = next(CLASS_COUNTS)
        model = torchvision.models.get_model(architecture.name, num_classes=classes)
        yield make_entry(architecture.name, model, family=architecture.name, classes=classes)
    for size in "nsmlx":
        yield from iter_original_v5_entries(size)
        for family, task, p6 in itertools.product(("yolov8", "yolo11"), MODELS, (False, True)):
            if p6 and (family == "yolo11" or task == "classify"):
                continue
            (suffix, build), classes = MODELS[task], next(CLASS_COUNTS)
            name = f"{family}{size}{suffix}{'-p6' if p6 else ''}"
            model = build(f"{name}.yaml", nc=classes, verbose=False)
            yield make_entry(
                name, model, family=family, size=size, task=task, p6=p6, classes=classes
            )
    for name in SIMILAR_MODELS:
        build = tasks.ClassificationModel if "cls" in name else tasks.DetectionModel
        build = tasks.WorldModel if "world" in name else build
        yield make_entry(f"ultralytics-{name}", build(f"{name}.yaml", verbose=False))
    for name in SIMILAR_V5_MODELS:
        yield make_entry(name, v5.DetectionModel(Path(v5.__file__).parent / f"hub/{name}.yaml"))
    for name in ("squeezenet1_0", "resnext101_32x8d", "mobilenet_v3_small"):
        yield make_entry(name, torchvision.models.get_model(name))


if __name__ == "__main__":
    TABLE_PATH.write_bytes(lzma.compress(json.dumps(list(iter_entries())).encode()))
