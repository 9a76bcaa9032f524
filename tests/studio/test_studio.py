"""The studio's server, over real connections."""

import http.client
import json
import shlex
import signal
import socket
import time
from fractions import Fraction
from urllib.parse import quote

import clips
import httpx
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from studio_support import PATIENCE, pixels_of, png, running_studio
from support import relume_command, scenery

import relume
from relume.cli import app
from relume.geometry import Size
from relume.studio import library
from relume.studio.schemas import Stroke

pytestmark = pytest.mark.xdist_group("studio")
IMAGE = scenery(96, 64)
STROKE = {
    "action": "paint",
    "points": [[20, 20], [60, 20]],
    "radius": 10,
    "softness": 0.5,
    "opacity": 1,
    "protects": True,
    "channels": "all",
}


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    flags = "--upload-limit", "1", "--threads", "1"
    with running_studio(tmp_path_factory.mktemp("studio"), *flags) as studio:
        yield studio


def client_of(studio):
    return httpx.Client(base_url=f"{studio.address}api", timeout=PATIENCE, trust_env=False)


@pytest.fixture(scope="module")
def api(studio):
    with client_of(studio) as client:
        yield client


def upload(api, name, data):
    item = api.post("items", params={"name": name}, content=data).raise_for_status().json()
    return f"items/{item['id']}", item


def order(format="PNG", **controls):
    return {"model": "default", "controls": controls, "format": format, "frame": 0}


def wait_for(api, export, condition):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        now = next(one for one in api.get("exports").json() if one["id"] == export["id"])
        if condition(now):
            return now
        time.sleep(0.05)
    raise TimeoutError(now)


def ended(api, export):
    return wait_for(api, export, lambda now: now["state"] in ("done", "failed", "cancelled"))


def exported(api, path, body):
    export = ended(api, api.post(f"{path}/export", json=body).json())
    assert export["state"] == "done", export
    return api.get(f"exports/{export['id']}")


def raw_request(studio, method, path, headers):
    """httpx would tidy the path, and send the body that the headers promise."""
    connection = http.client.HTTPConnection("127.0.0.1", studio.port, timeout=PATIENCE)
    try:
        connection.request(method, path, headers=headers)
        return connection.getresponse().status
    finally:
        connection.close()


def test_it_listens_on_loopback_only(studio):
    sockets = psutil.Process(studio.process.pid).net_connections()
    assert [s.laddr for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", studio.port)]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "evil.example"},
        {"Host": "localhost.evil.example:{port}"},
        {"Host": "127.0.0.1:{port}@evil.example"},
        {"Host": "evil.example:{port}", "Origin": "http://evil.example:{port}"},
        {"Host": ""},
        {"Origin": "http://evil.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://127.0.0.1:{port}.evil.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_foreign_requests_are_refused(studio, headers):
    headers = {name: value.format(port=studio.port) for name, value in headers.items()}
    for method, path in (("GET", "/api/studio"), ("POST", "/api/items"), ("GET", "/main.js")):
        assert raw_request(studio, method, path, headers) == 403


@pytest.mark.parametrize("host", ["localhost:{port}", "LOCALHOST:9", "[::1]:{port}"])
def test_its_own_names_are_taken_through_any_tunnel(studio, host):
    host = host.format(port=studio.port)
    assert (
        raw_request(studio, "GET", "/api/studio", {"Host": host, "Origin": f"http://{host}"}) == 200
    )


@pytest.mark.parametrize(
    "path", ["/../api.py", "/%2e%2e/api.py", "/..%2fapi.py", "/a%00", "/api/items/../../../api.py"]
)
def test_only_the_pages_files_are_served(studio, path):
    assert raw_request(studio, "GET", path, {}) == 404


def test_the_page_may_load_nothing_from_elsewhere(studio, api):
    policy = api.get(studio.address).headers["content-security-policy"]
    assert "default-src 'self';" in policy and "frame-ancestors 'none'" in policy


def test_a_request_cannot_name_a_file_of_the_machine(api, tmp_path):
    private = clips.write_clip(tmp_path / "private.ts", clips.pan(3))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{private}\n#EXT-X-ENDLIST\n"
    for name, text in (("a.m3u8", playlist), ("a.mp4", "ffconcat version 1.0\nfile input.mp4\n")):
        answer = api.post("items", params={"name": name}, content=text)
        assert "not a picture or video that the studio takes" in answer.json()["error"]
    path, _ = upload(api, "a.png", png(IMAGE))
    for action in ("edit", "export"):
        answer = api.post(f"{path}/{action}", json=order() | {"model": str(private)})
        assert "The studio has no model" in answer.json()["error"]


def test_the_upload_limit_is_stated_and_enforced(studio, api):
    files = studio.files()
    assert api.get("studio").json()["uploadMegabytes"] == 1
    assert raw_request(studio, "POST", "/api/items", {"Content-Length": str(10**12)}) == 413
    answer = api.post("items", content=iter([bytes(100_000)] * 11))  # with no declared length
    assert answer.status_code == 413 and "limit of 1 MB" in answer.json()["error"]
    assert studio.files() == files


@pytest.mark.parametrize("data", [b"", b"words", png(IMAGE)[:200]], ids=["empty", "text", "cut"])
def test_a_bad_file_is_named_as_the_user_knows_it_and_removed(studio, api, data):
    files = studio.files()
    answer = api.post("items", params={"name": "my shot.png"}, content=data)
    assert answer.status_code == 400 and "Cannot read my shot.png:" in answer.json()["error"]
    assert studio.files() == files


def test_closing_a_file_and_its_export_leaves_nothing(studio, api):
    files = studio.files()
    path, item = upload(api, "../../up\r\nSet-Cookie: a.png", png(IMAGE))
    api.post(f"{path}/mask", json=STROKE)
    download = exported(api, path, order())
    assert item["name"] == "up  Set-Cookie: a.png" and "set-cookie" not in download.headers
    api.delete(path), api.delete(str(download.url))
    assert studio.files() == files


@pytest.mark.parametrize(
    ("name", "format", "controls"),
    [
        ("plain.png", "PNG", {}),
        ("-фото $(ü) 'x' 100%d.png", "TIFF", {"intensity": 0.7, "tone": 1e-05, "style": 2}),
        ("misnamed.jpg", "JPEG", {"scale": 0.5, "passes": 2, "wrap": True, "seed": 2**32 - 1}),
        ("all.PNG", "PNG", {"rect": [4, 4, 80, 0], "motion_scale": [1, -1], "auto_mask": False}),
    ],
)
def test_an_export_is_what_the_shown_command_writes(
    api, tmp_path, monkeypatch, name, format, controls
):
    path, item = upload(api, name, png(IMAGE))
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(png(IMAGE))
    if controls:
        api.post(f"{path}/mask", json=STROKE)
        (tmp_path / item["maskName"]).write_bytes(api.get(f"{path}/mask").content)
    app(shlex.split(api.post(f"{path}/command", json=order(format, **controls)).json())[1:])
    (output,) = tmp_path.glob("*.relume.*")
    download = exported(api, path, order(format, **controls))
    assert quote(output.name) in download.headers["content-disposition"]
    assert np.array_equal(pixels_of(download.content), pixels_of(output))
    assert not np.array_equal(pixels_of(output), IMAGE)


def test_a_videos_export_is_what_the_shown_command_writes(api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clip = clips.write_clip(tmp_path / "clip.mp4", clips.pan(4), sound="aac")
    path, item = upload(api, clip.name, clip.read_bytes())
    api.post(f"{path}/mask", json=STROKE)
    (tmp_path / item["maskName"]).write_bytes(api.get(f"{path}/mask").content)
    body = order("FFV1", detail=1.5)
    app(shlex.split(api.post(f"{path}/command", json=body).json())[1:])
    (tmp_path / "export.mkv").write_bytes(exported(api, path, body).content)
    got, want = (clips.packets_of(name, "video") for name in ("export.mkv", "clip.relume.mkv"))
    assert len(got) == 4 and got == want


@pytest.mark.parametrize(
    ("suffix", "times"),
    [
        (".mp4", [0, 1, 5, 6, 40, 41]),
        (".mkv", [3, 4, 5, 20, 21, 22]),
        (".ts", None),
        (".avi", None),
    ],
)
def test_scrubbing_reaches_each_frame(api, tmp_path, suffix, times):
    greys = [np.full((32, 48, 3), 30 + 35 * index, np.uint8) for index in range(6)]
    clip = clips.write_clip(tmp_path / f"a{suffix}", greys, times=times, time_base=Fraction(1, 30))
    path, item = upload(api, clip.name, clip.read_bytes())
    shown = [api.post(f"{path}/frame", json={"frame": n}).content[0] for n in range(item["frames"])]
    assert shown == pytest.approx([grey[0, 0, 0] for grey in greys], abs=3)
    assert api.post(f"{path}/frame", json={"frame": 6}).status_code == 400


def test_exports_queue_show_their_pace_and_cancel(studio, api, tmp_path):
    clip = clips.write_clip(tmp_path / "long.mp4", [IMAGE] * 600)
    path, _ = upload(api, clip.name, clip.read_bytes())
    files = studio.files()
    first, second = (api.post(f"{path}/export", json=order("MP4", scale=4)).json() for _ in "12")
    running = wait_for(api, first, lambda now: now["secondsLeft"])
    assert 2 <= running["done"] < running["total"] == 600 and second["state"] == "queued"
    assert "being exported" in api.delete(path).json()["error"]
    for export in (second, first):
        api.post(f"exports/{export['id']}/cancel")
        assert ended(api, export)["state"] == "cancelled"
        assert api.get(f"exports/{export['id']}").status_code == 404
    assert ended(api, second)["done"] == 0 and studio.files() == files


def test_a_failed_export_says_why(api):
    path, _ = upload(api, "small.png", png(IMAGE))
    export = ended(api, api.post(f"{path}/export", json=order(rect=[0, 0, 500, 500])).json())
    assert export["state"] == "failed" and "leaves the 96x64 frame" in export["error"]


def test_a_request_that_has_gone_stale_is_not_rendered(studio, api):
    """Each style warns when it is first rendered, so the warning tells who rendered it."""
    path, _ = upload(api, "a.png", png(IMAGE))
    api.post(f"{path}/edit", json=order()).raise_for_status()
    busy, stale = (http.client.HTTPConnection("127.0.0.1", studio.port, PATIENCE) for _ in "12")
    busy.request("POST", f"/api/{path}/edit", json.dumps(order(scale=4, passes=10)))
    api.get("studio")
    stale.request("POST", f"/api/{path}/edit", json.dumps(order(skin=0.5)))
    stale.close()
    assert "skin" in api.post(f"{path}/edit", json=order(skin=0.5)).headers["x-notes"]
    assert busy.getresponse().status == 200
    busy.close()


def test_presets_are_those_of_the_command(api, tmp_path):
    text = api.post("presets/write", json=order(intensity=0.8, rect=[0, 1, 2, 3])).json()
    (tmp_path / "look.toml").write_text(text)
    want = relume.Controls(intensity=0.8, rect=(0, 1, 2, 3))
    assert relume.load_preset(tmp_path / "look.toml") == want
    assert relume.Controls(**api.post("presets/read", content=text).json()) == want
    error = api.post("presets/read?name=mine.toml", content="intensty = 1").json()["error"]
    assert "preset mine.toml." in error and "intensity" in error


@pytest.mark.parametrize(
    ("action", "body", "cause"),
    [
        ("edit", "[", "body is not valid"),
        ("edit", order() | {"frame": "0"}, "frame is not valid: Input should be a valid integer"),
        ("edit", order(intensty=1), "made of Relume's controls"),
        ("export", order("DOC"), "format is not valid: it must be one of PNG"),
        ("mask", STROKE | {"radius": 0}, "radius is not valid: Input should be greater"),
        ("mask", {"action": "smudge"}, "action is not valid: Input should be 'paint'"),
    ],
)
def test_a_bad_request_is_told_its_cause_and_cure(api, action, body, cause):
    path, _ = upload(api, "a.png", png(IMAGE))
    answer = api.post(f"{path}/{action}", content=body if body == "[" else json.dumps(body))
    error = answer.json()["error"]
    assert answer.status_code == 400 and cause in error and error.endswith("Reload the page.")


_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.just(10**400)
    | st.floats()
    | st.sampled_from(["", "1", "all"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)
_POINTS = st.lists(st.lists(st.floats(), min_size=2, max_size=2), max_size=3)


@settings(max_examples=100)
@given(st.sampled_from(list(STROKE)), _JSON, _POINTS | st.just(STROKE["points"]))
def test_any_stroke_is_painted_or_refused(key, value, points):
    try:
        stroke = Stroke.parse(json.dumps(STROKE | {"points": points} | {key: value}))
    except relume.RelumeError:
        return
    assert library.painted(np.full((8, 8, 3), 255, np.uint8), stroke).shape == (8, 8, 3)


def stroke(**changes):
    return Stroke.parse(json.dumps(STROKE | changes))


def test_a_stroke_has_its_radius_softness_and_channels():
    white = np.full((40, 80, 3), 255, np.uint8)
    column = library.painted(white.copy(), stroke(points=[[20.5, 20.5], [60.5, 20.5]]))[:, 40, 0]
    assert (column[15:26] == 0).all() and (column[:10] == 255).all() and (column[31:] == 255).all()
    assert (np.diff(column[25:32].astype(int)) > 0).all()
    half = library.painted(white.copy(), stroke(channels="tone", opacity=0.5))
    assert half[20, 40].tolist() == [255, 128, 255]
    assert library.painted(half, stroke(protects=False))[20, 40].tolist() == [255, 255, 255]
    outside = library.painted(white.copy(), stroke(points=[[-3, 20]], softness=0))
    assert (outside[20, :5] == 0).all() and (outside[:, 8:] == 255).all()


def test_undo_goes_back_a_stated_way_and_forgets_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "UNDO_STEPS", 3)
    mask, states = library.Mask(tmp_path, Size(80, 40)), []
    for x in range(5):
        mask.paint(stroke(points=[[15 * x, 20]]))
        states.append(pixels_of(mask.path))
    for _ in range(9):
        mask.step(-1)
    assert np.array_equal(pixels_of(mask.path), states[1]) and len(list(tmp_path.iterdir())) == 4
    mask.step(1)
    mask.invert(library.CHANNELS["all"])
    assert np.array_equal(pixels_of(mask.path), 255 - states[2]) and not mask.describe()["canRedo"]
    mask.clear()
    assert mask.path is None


@pytest.mark.slow
def test_it_cleans_up_when_stopped_and_after_one_that_was_killed(tmp_path):
    with running_studio(tmp_path) as killed:
        killed.process.kill()
    left = killed.files()
    clip = clips.write_clip(tmp_path / "long.mp4", [IMAGE] * 300)
    with running_studio(tmp_path) as studio:
        assert left and not left & studio.files()
        with (
            client_of(studio) as api,
            socket.create_connection(("127.0.0.1", studio.port)) as stalled,
        ):
            path, _ = upload(api, clip.name, clip.read_bytes())
            export = api.post(f"{path}/export", json=order("MP4", scale=4)).json()
            stalled.sendall(b"POST /api/items HTTP/1.1\r\nHost: localhost\r\n")
            stalled.sendall(b"Content-Length: 9\r\n\r\n")
            wait_for(api, export, lambda now: now["done"] > 1)
            studio.process.send_signal(signal.SIGHUP)
            assert studio.process.wait(PATIENCE) == 0
    assert list(tmp_path.iterdir()) == [clip]


def test_a_port_that_is_taken_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = relume_command("studio", "--port", taken.getsockname()[1], timeout=PATIENCE)
    assert done.returncode == 2 and "Choose another --port" in done.stderr
