from fractions import Fraction

import av
import numpy as np
import pytest
from clips import frames_of, packets_of, pan, write_clip
from support import small_model

import relume

MODEL, ZERO = small_model(), relume.Controls(intensity=0)
LOSSLESS = {"codec": "ffv1", "pixel_format": "bgr0", "matrix": 0, "full_range": True}


def render(source, name, **options):
    return relume.render_file(source, source.with_name(name), model=MODEL, **options).output


def times_of(path):
    return [frame.pts * frame.time_base for frame in frames_of(path)]


@pytest.mark.parametrize(("option", "motion"), [("auto", "estimate"), ("none", None)])
def test_a_clip_is_what_the_renderer_gives(tmp_path, option, motion):
    pictures, reports = pan(6), []
    source = write_clip(tmp_path / "in.mkv", pictures, **LOSSLESS)
    output = render(
        source, "out.mkv", codec="ffv1", motion=option, progress=lambda *r: reports.append(r)
    )
    renderer = relume.Renderer(MODEL)
    for frame, picture in zip(frames_of(output), pictures, strict=True):
        assert np.array_equal(
            frame.to_ndarray(format="rgb24"), renderer.render(picture, motion=motion)
        )
    assert reports == [(done, 6) for done in range(7)]


@pytest.mark.parametrize(
    ("name", "codec"),
    [("o.mp4", None), ("o.mov", "hevc"), ("o.mkv", None), ("o.mkv", "ffv1"), ("o.webm", None)],
)
def test_uneven_timestamps_are_kept(tmp_path, name, codec):
    times = [120, 150, 200, 210, 400, 433, 900, 901, 1000, 1500]
    source = write_clip(tmp_path / "in.mkv", pan(10), times=times, time_base=Fraction(1, 1000))
    assert times_of(render(source, name, codec=codec)) == [Fraction(time, 1000) for time in times]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".mov"])
@pytest.mark.parametrize("sound_start", [0, 0.3])
def test_sound_is_copied_in_step(tmp_path, suffix, sound_start):
    options = {"time_base": Fraction(1001, 24000), "sound": "aac", "sound_start": sound_start}
    source = write_clip(tmp_path / f"in{suffix}", pan(24), **options)
    output = render(source, f"out{suffix}")
    assert times_of(output) == times_of(source)
    assert packets_of(output, "audio") == packets_of(source, "audio")
    with av.open(str(output)) as after, av.open(str(source)) as before:
        assert after.streams.audio[0].language == "fra"
        assert after.duration == pytest.approx(before.duration, abs=2000)


def test_sound_that_does_not_fit_is_converted(tmp_path, caplog):
    output = render(write_clip(tmp_path / "in.mp4", pan(15), sound="aac"), "out.webm")
    with av.open(str(output)) as file:
        samples = np.hstack([frame.to_ndarray() for frame in file.decode(audio=0)])[0]
    assert len(samples) == pytest.approx(24000, abs=2048)
    assert samples[2000:20000].std() == pytest.approx(0.5 / 2**0.5, rel=0.1)
    assert "becomes libopus" in caplog.text


def test_chapters_and_attachments_are_kept_or_named(tmp_path, caplog):
    def prepare(file, _):
        file.metadata["title"] = "Ünïcode"
        file.add_attachment("font.ttf", "font/ttf", b"glyphs")
        file.set_chapters(
            [
                {
                    "id": 1,
                    "start": 0,
                    "end": 100,
                    "time_base": Fraction(1, 1000),
                    "metadata": {"title": "One"},
                }
            ]
        )

    source = write_clip(tmp_path / "in.mkv", pan(4), prepare=prepare)
    for name, attachments in (("out.mkv", [b"glyphs"]), ("out.mp4", [])):
        with av.open(str(render(source, name))) as file:
            assert file.metadata["title"] == "Ünïcode"
            assert [chapter["metadata"]["title"] for chapter in file.chapters()] == ["One"]
            assert [stream.data for stream in file.streams.attachments] == attachments
        assert ("attachment stream 1, so it is left out" in caplog.text) == (not attachments)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p", "yuv420p10le"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "tagged"), [(1, 1), (6, 6), (2, 6)])
def test_colours_hold_at_zero(tmp_path, caplog, pixel_format, full_range, matrix, tagged):
    colours = np.uint8([[200, 30, 30], [30, 200, 30], [0, 0, 0], [255, 255, 255]])
    bars = np.broadcast_to(colours.repeat(32, 0), (32, 128, 3)).copy()
    options = {"pixel_format": pixel_format, "matrix": matrix, "full_range": full_range}
    source = write_clip(tmp_path / "in.mp4", [bars] * 2, **options)
    frame = frames_of(render(source, "out.mp4", controls=ZERO))[0]
    assert (frame.format.name.replace("yuvj", "yuv"), frame.colorspace) == (pixel_format, tagged)
    assert frame.color_range == 1 + full_range
    got, want = (
        f.to_ndarray(format="rgb24")[16, 16::32].astype(int) for f in (frame, frames_of(source)[0])
    )
    assert abs(got - want).max() <= 2
    assert ("suggests BT.601" in caplog.text) == (matrix == 2)


def test_rgb_video_becomes_tagged_yuv(tmp_path):
    source = write_clip(
        tmp_path / "in.mkv", [np.full((32, 32, 3), (200, 30, 90), np.uint8)], **LOSSLESS
    )
    frame = frames_of(render(source, "out.mp4", controls=ZERO))[0]
    assert (frame.format.name, frame.colorspace, frame.color_range) == ("yuv420p", 6, 1)
    assert frame.to_ndarray(format="rgb24")[9, 9].tolist() == pytest.approx([200, 30, 90], abs=2)


@pytest.mark.parametrize("degrees", [90, -90, 180])
def test_a_turned_clip_is_rendered_upright(tmp_path, degrees):
    picture = pan(1)[0]
    source = write_clip(
        tmp_path / "in.mkv",
        [picture],
        prepare=lambda _, v: v.set_display_rotation(degrees),
        **LOSSLESS,
    )
    frame = frames_of(render(source, "out.mkv", codec="ffv1"))[0]
    assert frame.rotation % 360 == degrees % 360
    shown = np.rot90(frame.to_ndarray(format="rgb24"), degrees // 90)
    assert np.array_equal(shown, relume.Renderer(MODEL).render(np.rot90(picture, degrees // 90)))


@pytest.mark.parametrize("size", [(65, 33), (2, 2), (1, 1)])
def test_awkward_sizes(tmp_path, size):
    source = write_clip(tmp_path / "in.mkv", pan(3, *size), codec="ffv1")
    assert [(f.width, f.height) for f in frames_of(render(source, "out.mp4"))] == [size] * 3


def test_pixel_shape_is_kept(tmp_path):
    def prepare(_, video):
        video.codec_context.sample_aspect_ratio = Fraction(4, 3)

    with av.open(
        str(render(write_clip(tmp_path / "in.mp4", pan(2), prepare=prepare), "o.mp4"))
    ) as file:
        assert file.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


def test_a_stream_without_timestamps(tmp_path):
    times = times_of(render(write_clip(tmp_path / "in.h264", pan(5)), "out.mp4"))
    assert len(times) == 5
    assert len(set(np.diff(times))) == 1


@pytest.mark.parametrize(
    ("name", "options"), [("in.mp4", {}), ("in.mp4", {"movflags": "faststart"}), ("in.mkv", {})]
)
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.8])
def test_a_clip_cut_short_is_refused_and_leaves_nothing(tmp_path, name, options, kept):
    source = write_clip(tmp_path / name, pan(60), options=options)
    source.write_bytes(source.read_bytes()[: int(source.stat().st_size * kept)])
    with pytest.raises(relume.RelumeError, match="damaged"):
        render(source, "out.mp4")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("clip", "name", "options", "cause"),
    [
        ({"transfer": 16, "pixel_format": "yuv420p10le"}, "out.mp4", {"codec": "vp9"}, "HDR"),
        ({}, "out.png", {}, "cannot be written as out.png"),
        ({}, "out.mp4", {"codec": "ffv1"}, "write .mkv"),
        ({}, "out.mp4", {"motion": "fast"}, "auto, estimate, none"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, clip, name, options, cause):
    source = write_clip(tmp_path / "in.mp4", pan(2), **clip)
    with pytest.raises(relume.RelumeError, match=cause):
        render(source, name, **options)
    assert list(tmp_path.iterdir()) == [source]


def test_priming_samples_do_not_shift_the_picture(tmp_path):
    source = write_clip(tmp_path / "in.mp4", pan(3), sound="aac")
    assert packets_of(source, "audio")[0][0] < 0
    assert times_of(render(source, "out.mkv"))[0] == 0


def test_sound_that_a_decoder_holds_back_is_kept(tmp_path):
    def prepare(file, _):
        file.streams.audio[0].bit_rate = 128_000

    source = write_clip(tmp_path / "in.wmv", pan(15), codec="wmv2", sound="wmav2", prepare=prepare)
    counts = []
    for path in (source, render(source, "out.mkv")):
        with av.open(str(path)) as file:
            counts.append(sum(frame.samples for frame in file.decode(audio=0)))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9", "ffv1"])
@pytest.mark.parametrize("bits", [10, 16])
def test_depth_is_kept_or_its_loss_is_named(tmp_path, caplog, codec, bits):
    source = write_clip(tmp_path / "in.mkv", pan(1), codec="ffv1", pixel_format=f"yuv422p{bits}le")
    kept = frames_of(render(source, "out.mkv", codec=codec))[0].format.components[0].bits
    assert (f"holds {kept} bits, not {bits}" in caplog.text) == (kept != bits)
