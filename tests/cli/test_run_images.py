"""`run` gives a model the exact pixels of an image, or an error that names the cause."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, TiffImagePlugin

from tests.support import image_files
from tests.support.image_files import encode_16_bit_png, encode_tiff

RAMP = np.arange(12).reshape(3, 4)
COLORS = np.random.default_rng(0).integers(0, 256, (3, 4, 3), "u1")
SAMPLES_16_BIT = RAMP * 5957 + 1


def encode(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def encode_pages(format):
    first, second = (Image.new("L", (4, 3), value) for value in (10, 200))
    return encode(first, format, save_all=True, append_images=[second])


@pytest.fixture
def run_image(cli, identity_model):
    """A function that runs an identity model on an image file's bytes, with white as 1."""

    def run(data, *options, channel_count=1, output="output.npz", **model_options):
        Path("image").write_bytes(data)
        model = identity_model(channel_count, **model_options)
        return cli("run", model, "image", "--device=cpu", "--pixel-max=1", "-o", output, *options)

    return run


def assert_pixels(outcome, expected, atol=1e-7):
    """Compare the model's input with `expected`, which is HW or HWC."""
    assert outcome.status == 0, outcome.err
    actual = np.load("output.npz")["conv"][0].transpose(1, 2, 0)
    assert actual.shape == np.atleast_3d(expected).shape
    np.testing.assert_allclose(actual, np.atleast_3d(expected), rtol=0, atol=atol)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(
    ("bit_depth", "photometric", "order"),
    [(4, 0, "<"), (8, 0, "<"), (12, 1, "<"), (16, 0, "<"), (16, 1, "<"), (16, 1, ">")],
)
def test_gray_tiff_is_scaled_by_its_bit_depth(bit_depth, photometric, order, deflate, run_image):
    white = 2**bit_depth - 1
    samples = RAMP * white // 11
    outcome = run_image(
        encode_tiff(samples, bit_depth, photometric=photometric, order=order, deflate=deflate)
    )
    assert_pixels(outcome, samples / white if photometric else 1 - samples / white)
    assert ("invert WhiteIsZero" in outcome.err) == (photometric == 0)


def test_netpbm_is_scaled_by_its_maximum_value(run_image):
    outcome = run_image(b"P5 4 3 1023\n" + (RAMP * 93).astype(">u2").tobytes())
    assert_pixels(outcome, RAMP / 11, atol=1e-5)
    assert "rescale samples from 0..1023" in outcome.err


REJECTED_IMAGES = {
    "png-rgb16": (encode_16_bit_png(np.ones((3, 4, 3)), image_files.RGB), "16-bit samples"),
    "png-rgba16": (encode_16_bit_png(np.ones((3, 4, 4)), image_files.RGBA), "16-bit samples"),
    "png-la16": (encode_16_bit_png(np.ones((3, 4, 2)), image_files.GRAY_ALPHA), "16-bit samples"),
    "tiff-rgb16": (encode_tiff(np.ones((3, 4, 3)), 16, photometric=2), "16-bit samples"),
    "ppm-rgb10": (b"P6 1 1 1023\n" + bytes(6), "10-bit samples"),
    "tiff-int8": (encode_tiff(RAMP, 8, sample_format=2), "signed 8-bit"),
    "tiff-int16": (encode_tiff(RAMP, 16, sample_format=2), "signed 16-bit"),
    "tiff-uint32": (encode_tiff(RAMP, 32), "32-bit samples"),
    "tiff-float": (encode_tiff(RAMP, 32, sample_format=3), "floating-point"),
    "tiff-10-bit": (encode_tiff(RAMP, 10), "unsupported TIFF image: 'unknown pixel mode'"),
    "tiff-no-photometric": (encode_tiff(RAMP, 8, photometric=None), "PhotometricInterpretation"),
    "tiff-pages": (encode_pages("TIFF"), "2 pages"),
    "gif-frames": (encode_pages("GIF"), "2 pages"),
    "png-frames": (encode_pages("PNG"), "2 pages"),
    "webp-frames": (encode_pages("WEBP"), "2 pages"),
    "pgm-sequence": (b"P5 2 1 255\nab" * 2, "several images"),
    "png-truncated": (encode(COLORS)[:60], "corrupt image"),
    "too-many-pixels": (b"P5 60000 60000 255\n", "exceeds limit"),
    "text": (b"not an image", "not a .npy or .npz file, or an image"),
}


@pytest.mark.parametrize("case", REJECTED_IMAGES)
def test_inexact_or_corrupt_image_is_rejected_with_the_cause(case, run_image):
    data, cause = REJECTED_IMAGES[case]
    outcome = run_image(data)
    assert (outcome.status, Path("output.npz").exists()) == (1, False)
    assert cause in outcome.err


def test_image_with_previews_uses_primary_image(run_image):
    outcome = run_image(encode_pages("MPO"))
    assert_pixels(outcome, np.full((3, 4), 10 / 255))
    assert "use the primary image of 2" in outcome.err
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for subfile_type, image in enumerate([COLORS, COLORS[:1, :1]]):
            Image.fromarray(image).save(writer, "TIFF", tiffinfo={254: subfile_type})
            writer.newFrame()
    assert_pixels(run_image(file.getvalue(), channel_count=3), COLORS / 255)


def make_palette_image():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([0, 0, 0, 51, 51, 51])
    return image


# Each has a fully transparent black pixel, then an opaque one of gray 0.2.
TRANSPARENT_IMAGES = {
    "rgba": encode(np.array([[[0, 0, 0, 0], [51, 51, 51, 255]]], "u1")),
    "gray-alpha": encode(np.array([[[0, 0], [51, 255]]], "u1")),
    "gray-key": encode(np.array([[0, 51]], "u1"), transparency=0),
    "rgb-key": encode(np.array([[[0] * 3, [51] * 3]], "u1"), transparency=(0, 0, 0)),
    "palette": encode(make_palette_image(), transparency=0),
    "gif": encode(make_palette_image(), "GIF", transparency=0),
    "gray16-key": encode_16_bit_png(np.array([[0, 13107]]), image_files.GRAY, 0),
}


@pytest.mark.parametrize("case", TRANSPARENT_IMAGES)
def test_transparent_image_requires_background(case, run_image):
    rejected = run_image(TRANSPARENT_IMAGES[case])
    assert rejected.status == 1
    assert "1 of 2 pixels are transparent" in rejected.err
    assert "give --background" in rejected.err
    outcome = run_image(TRANSPARENT_IMAGES[case], "--background", "white")
    assert_pixels(outcome, [[1, 0.2]])
    assert "composite alpha over #ffffff" in outcome.err


def test_partial_alpha_is_blended(run_image):
    alpha = (RAMP * 23).astype("u1")[..., None]
    outcome = run_image(encode(np.dstack([COLORS, alpha])), "--background=#ff8000", channel_count=3)
    expected = (COLORS * (alpha / 255) + [255, 128, 0] * (1 - alpha / 255)) / 255
    assert_pixels(outcome, expected, atol=0.51 / 255)


def test_run_prints_each_image_conversion(run_image):
    exif = Image.Exif()
    exif[274] = 6  # The stored image has to be turned clockwise.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    opaque = np.dstack([COLORS, np.full((3, 4), 255, "u1")])
    outcome = run_image(encode(opaque, exif=exif, icc_profile=profile), "--mean=0.5", "--std=2")
    luma = np.rot90(COLORS, -1) @ [0.299, 0.587, 0.114] / 255
    assert_pixels(outcome, (luma - 0.5) / 2, atol=0.51 / 255 / 2)
    assert (
        "image: apply EXIF orientation 6, ignore the ICC profile, drop the alpha channel, which is "
        "opaque, convert RGB to gray (ITU-R 601 luma), scale pixels from 0..255 to 0..1, "
        "subtract 0.5, divide by 2\n"
    ) in outcome.err


def test_gray_and_cmyk_are_converted_for_an_rgb_model(run_image):
    outcome = run_image(encode_16_bit_png(SAMPLES_16_BIT, image_files.GRAY), channel_count=3)
    assert_pixels(outcome, np.dstack([SAMPLES_16_BIT / 65535] * 3))
    assert "replicate gray to RGB" in outcome.err
    outcome = run_image(encode(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF"), channel_count=3)
    assert_pixels(outcome, [[[0, 1, 1]]])
    assert "convert CMYK to RGB" in outcome.err


def test_resized_16_bit_image_stays_between_black_and_white(run_image):
    edge = encode_16_bit_png(np.array([[0, 0, 65535, 65535]]), image_files.GRAY)
    assert run_image(edge, "--fit=resize", inputSize=[1, 16, 1]).status == 0
    pixels = np.load("output.npz")["conv"]
    assert (pixels.size, pixels.min(), pixels.max()) == (16, 0, 1)


@pytest.mark.parametrize("output", ["output.png", "output.tif"])
def test_16_bit_input_is_written_as_16_bits(output, run_image):
    data = encode_16_bit_png(SAMPLES_16_BIT, image_files.GRAY)
    assert "write 16-bit gray" in run_image(data, "--mean=0.3", "--std=0.2", output=output).err
    with Image.open(output) as image:
        np.testing.assert_array_equal(image, SAMPLES_16_BIT)


@pytest.mark.parametrize(("output", "channel_count"), [("output.bmp", 1), ("output.png", 3)])
def test_16_bit_input_is_narrowed_only_on_request(output, channel_count, run_image):
    data = encode_16_bit_png(RAMP * 257 * 20, image_files.GRAY)
    rejected = run_image(data, output=output, channel_count=channel_count)
    assert (rejected.status, Path(output).exists()) == (2, False)
    assert "--bit-depth 8" in rejected.err
    assert run_image(data, "--bit-depth=8", output=output, channel_count=channel_count).status == 0
    with Image.open(output) as image:
        np.testing.assert_array_equal(image.convert("L"), RAMP * 20)


def test_clipping_of_output_is_reported(run_image):
    outcome = run_image(encode(np.array([[10, 200, 250]], "u1")), output="output.png", gain=2)
    assert "clip 2 samples" in outcome.err
    with Image.open("output.png") as image:
        assert np.asarray(image).tolist() == [[20, 255, 255]]


def test_nan_output_writes_no_image(run_image):
    outcome = run_image(encode(COLORS), output="output.png", gain=np.nan)
    assert (outcome.status, Path("output.png").exists()) == (1, False)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--fit=resize", "the model has no image size"),
        ("--pixel-max=0", "must be positive"),
        ("--mean=nan", "must be finite"),
        ("--mean=1,2,3", "mean has 3 values"),
        ("--std=0", "must not contain 0"),
        ("--background=#ffffff80", "expected a color"),
    ],
)
def test_inapplicable_image_option_is_rejected(option, cause, run_image):
    outcome = run_image(encode(COLORS), option)
    assert outcome.status == 2
    assert cause in outcome.err
