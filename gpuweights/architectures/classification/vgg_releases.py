"""Identifies MatConvNet's VGG networks, and the five published releases of its VGG-19 file."""

import math

from ..network_info import NetworkInfo
from ..shape_check import TensorInfos
from . import vgg

_FC7_FEATURES = 4096
_VGG19_RELEASES_BY_MD5 = {
    "8ee3263992981a1d26e73b3ca028a123": "until late 2015 (beta16)",
    "7354f1087a23b7fb4221c6a4b5653cd0": "from 2015-11-21",
    "b9b4a9eb1c2fb3b50e1ec1aca6f22342": "from 2015-12-03",
    "49e623de543b207d57fab0f6eaf79a7e": "from 2016-04-13",
    "106118b7cf60435e6d8e04f6a6dc3657": "since 2016-09-30, the current one",
}


def detect_matconvnet_vgg(tensors: TensorInfos) -> NetworkInfo | None:
    """Describe `tensors` if they are MatConvNet's VGG-16 or VGG-19; otherwise return None.

    The weights have torchvision's sizes in the same order, but the linear layers are convolutions.
    """
    filter_sizes = [info.size for info in tensors.values() if len(info.shape) == 4]
    for architecture in vgg.ARCHITECTURES:
        if architecture.name not in ("vgg16", "vgg19"):
            continue
        shapes = architecture.get_shapes({}).values()
        expected_sizes = [math.prod(shape) for shape in shapes if len(shape) > 1]
        if filter_sizes[:-1] == expected_sizes[:-1] and filter_sizes[-1] % _FC7_FEATURES == 0:
            class_count = filter_sizes[-1] // _FC7_FEATURES
            return NetworkInfo(family=architecture.family, task="classify", classes=class_count)
    return None


def describe_vgg19_release(md5: str) -> str:
    """Return a note that names the release whose hexadecimal digest is `md5`, if there is one."""
    if md5 in _VGG19_RELEASES_BY_MD5:
        return f"it is imagenet-vgg-verydeep-19.mat as published {_VGG19_RELEASES_BY_MD5[md5]}"
    return f"its MD5, {md5}, matches no published imagenet-vgg-verydeep-19.mat"
