"""Images as Temper reads, scales and writes them, against Pillow."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from conftest import BUILD, runner
from PIL import Image, ImageCms, ImageOps

WIDTH, HEIGHT = 53, 38


def pattern(channels=3, size=(WIDTH, HEIGHT), seed=0):
    """Slopes with noise: unlike itself under every flip, and hard on a filter."""
    y, x = np.mgrid[: size[1], : size[0]]
    slopes = np.stack([x / size[0], y / size[1], (x + y) % 16 / 16, 1 - x / size[0]], -1)[..., :channels]
    noise = np.random.default_rng(seed).normal(0, 0.1, slopes.shape)
    return np.clip((slopes + noise) * 255, 0, 255).astype(np.uint8)


def saved(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def as_pillow_shows(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def distance(ours, theirs):
    assert ours.size == theirs.size
    return np.abs(np.asarray(ours).astype(int) - np.asarray(theirs)).max()


@pytest.fixture
def read(tmp_path):
    """What Temper says of some bytes, always named .jpg, with the image that it writes."""

    def run(data, *size):
        file = tmp_path / "pictüre.jpg"
        file.write_bytes(data)
        facts = json.loads(runner(BUILD / "tests" / "image_file")(*size, file).stdout)
        if "error" in facts:
            assert facts["error"].startswith(f"{file}: ")
            return facts
        image = Image.open(io.BytesIO((tmp_path / "pictüre.jpg.out.png").read_bytes()))
        assert image.text == {"source": str(file)}
        return facts | {"image": image}

    return run


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(values, interlaced=False, before=b"", after=b""):
    """The forms that Pillow reads but does not write."""
    height, width, channels = values.shape
    values = values.astype(values.dtype.newbyteorder(">"))
    adam7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
    passes = [values[y::dy, x::dx] for x, y, dx, dy in adam7] if interlaced else [values]
    rows = b"".join(b"\0" + row.tobytes() for part in passes for row in part)
    header = struct.pack(
        ">IIBBBBB", width, height, 8 * values.itemsize, [0, 4, 2, 6][channels - 1], 0, 0, interlaced
    )
    chunks = [chunk(b"IHDR", header), before, chunk(b"IDAT", zlib.compress(rows)), after, chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x10F] = "A maker"
    tags[0x112] = orientation
    return tags.tobytes()


RGB = Image.fromarray(pattern())
RGBA = Image.fromarray(pattern(4))
CMYK = Image.frombytes("CMYK", RGB.size, pattern(4).tobytes())
JPEG = saved(RGB, "JPEG", quality=90)


def ycck():
    """The same components, which Adobe's marker now calls YCCK."""
    data = bytearray(saved(CMYK, "JPEG"))
    data[data.index(b"Adobe") + 11] = 2
    return bytes(data)


FORMS = {
    **{f"png {mode}": saved(RGB.convert(mode), "PNG") for mode in ["1", "L", "P", "RGB"]},
    **{f"png {mode}": saved(RGBA.convert(mode), "PNG") for mode in ["LA", "RGBA"]},
    "png of 4 colours": saved(RGB.quantize(4), "PNG", bits=2),
    "png palette with alpha": saved(RGBA.quantize(64), "PNG"),
    "png with a clear colour": saved(RGB, "PNG", transparency=RGB.getpixel((3, 3))),
    "png with a clear grey": saved(RGB.convert("L"), "PNG", transparency=100),
    "png interlaced": png(pattern(), interlaced=True),
    "png interlaced with alpha": png(pattern(4), interlaced=True),
    "png with gamma": png(pattern(), before=chunk(b"gAMA", struct.pack(">I", 100000))),
    "png with EXIF last": png(pattern(), after=chunk(b"eXIf", exif(6)[6:])),
    "png with a tail": png(pattern()) + b"more",
    **{f"jpeg {form}": saved(RGB, "JPEG", subsampling=form) for form in ["4:4:4", "4:2:2", "4:2:0"]},
    "jpeg grey": saved(RGB.convert("L"), "JPEG"),
    "jpeg RGB": saved(RGB, "JPEG", keep_rgb=True),
    "jpeg CMYK": saved(CMYK, "JPEG"),
    "jpeg YCCK": ycck(),
    "jpeg progressive": saved(RGB, "JPEG", progressive=True),
    "jpeg with restarts": saved(RGB, "JPEG", restart_marker_rows=1),
    "jpeg with a second image": saved(RGB, "MPO", save_all=True, append_images=[ImageOps.flip(RGB)]),
    "jpeg with a video": JPEG + b"\0\0\0\x18ftypmp42" * 9,
    "jpeg padded": JPEG[:-2] + bytes(300) + JPEG[-2:],
    "jpeg with broken EXIF": saved(RGB, "JPEG", exif=b"Exif\0\0nonsense"),
    "jpeg with orientation 0": saved(RGB, "JPEG", exif=exif(0)),
    "webp lossy": saved(RGB, "WEBP"),
    "webp lossless": saved(RGB, "WEBP", lossless=True),
    "webp lossy with alpha": saved(RGBA, "WEBP"),
    "webp lossless with alpha": saved(RGBA, "WEBP", lossless=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_image_has_pillows_pixels(read, form):
    ours = read(FORMS[form])
    assert distance(ours["image"], as_pillow_shows(FORMS[form])) == 0
    assert not ours["animated"] and not ours["other_colours"]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_every_exif_orientation(read, kind):
    for orientation in range(1, 9):
        data = saved(RGB, kind, exif=exif(orientation, "<>"[orientation % 2]))
        theirs = as_pillow_shows(data)
        assert theirs.size == ((WIDTH, HEIGHT) if orientation < 5 else (HEIGHT, WIDTH))
        assert distance(read(data)["image"], theirs) == 0, orientation


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bits_are_rounded_to_8(read, channels):
    """Pillow clips 16-bit grey instead, so the reference is the same image in 8 bits."""
    values = np.random.default_rng(0).integers(0, 65536, (HEIGHT, WIDTH, channels), np.uint16)
    rounded = np.round(values / 257).astype(np.uint8)
    assert distance(read(png(values))["image"], as_pillow_shows(png(rounded))) == 0


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(read, kind):
    data = saved(RGBA, kind, save_all=True, append_images=[ImageOps.flip(RGBA)])
    ours = read(data)
    assert ours["animated"]
    assert distance(ours["image"], as_pillow_shows(data)) == 0


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_colour_profile_is_noticed_and_not_applied(read, kind):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    (red,) = struct.unpack_from(">I", srgb, srgb.index(b"rXYZ") + 4)
    wide = srgb[: red + 8] + struct.pack(">I", round(0.5151 * 65536)) + srgb[red + 12 :]  # Display P3's red
    for profile in [srgb, wide]:
        data = saved(RGB, kind, icc_profile=profile)
        ours = read(data)
        assert ours["other_colours"] == (profile is wide)
        assert distance(ours["image"], as_pillow_shows(data)) == 0


@pytest.mark.parametrize(
    "form", ["png interlaced", "jpeg 4:2:0", "jpeg progressive", "webp lossy", "webp lossless"]
)
def test_a_file_that_is_cut_short_is_refused(read, form):
    data = FORMS[form]
    for length in [len(data) // 2, len(data) - 3]:
        assert "cut short" in read(data[:length])["error"]


def test_a_jpeg_with_a_hole_is_refused_where_pillow_fills_in_grey(read):
    data = JPEG[: len(JPEG) * 2 // 3] + JPEG[-2:]
    assert as_pillow_shows(data).getpixel((WIDTH - 1, HEIGHT - 1)) == (128, 128, 128)
    assert "damaged" in read(data)["error"]


def test_a_12_bit_jpeg_is_refused(read):
    data = bytearray(JPEG)
    data[data.index(b"\xff\xc0") + 4] = 12
    assert "precision 12" in read(data)["error"]


@pytest.mark.parametrize("kind", ["GIF", "BMP", "TIFF", "AVIF"])
def test_another_format_is_named(read, kind):
    assert f" {kind} " in read(saved(RGB, kind))["error"]


@pytest.mark.parametrize(
    ("size", "target"),
    [
        ((640, 480), (64, 64)),
        ((333, 517), (96, 128)),
        ((1001, 300), (208, 48)),
        ((101, 64), (64, 64)),
        ((96, 64), (64, 64)),
        ((64, 64), (64, 64)),
        ((53, 38), (128, 80)),
        ((1, 1), (16, 32)),
    ],
)
def test_fitting_is_pillows_bicubic(read, size, target):
    image = Image.fromarray(pattern(size=size))
    ours = read(saved(image, "PNG"), "{}x{}".format(*target))["image"]
    assert distance(ours, ImageOps.fit(image, target, Image.Resampling.BICUBIC)) == 0
