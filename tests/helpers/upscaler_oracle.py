"""One frame of the upscaler, a pixel and a window at a time, in double precision.

It shares no code and no constant with the package, so that it can check the reference.
"""

import math

import numpy as np


def at(image, x, y):
    return image[min(max(y, 0), len(image) - 1), min(max(x, 0), image.shape[1] - 1)]


def bilinear(image, position):
    (x, fx), (y, fy) = ((math.floor(v - 0.5), (v - 0.5) % 1) for v in position)
    rows = [(1 - fx) * at(image, x, y + i) + fx * at(image, x + 1, y + i) for i in (0, 1)]
    return (1 - fy) * rows[0] + fy * rows[1]


def keys(d):
    d = abs(d)
    return 1.5 * d**3 - 2.5 * d**2 + 1 if d < 1 else -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2


def catmull_rom(image, position):
    x, y = (math.floor(v - 0.5) for v in position)
    taps = [(x + i, y + k) for i in range(-1, 3) for k in range(-1, 3) if {i, k} & {0, 1}]
    weights = np.array([keys(i + 0.5 - position[0]) * keys(k + 0.5 - position[1]) for i, k in taps])
    return weights @ [at(image, *tap) for tap in taps] / weights.sum()


def sigmoid(v):
    return 1 / (1 + np.exp(-v))


def softmax(v):
    return np.exp(v) / np.exp(v).sum(-1, keepdims=True)


def act(z):
    r = np.clip(z, -2, 2)
    return z * (0.5 + r * (0.41217 - 0.08108 * abs(r)))


def affine(w, name, x):
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def window(w, name, x):
    def norm(part):
        return w[f"{name}.{part}.gain"] * x / np.sqrt((x**2).sum(1, keepdims=True) + 2**-13)

    for part in ("attention", "mixer"):
        heads = []
        for i, table in enumerate(w.get(f"{name}.{part}.table", ())):
            own = slice(32 * i, 32 * i + 32)
            if part == "attention":
                q = norm(part) @ w[f"{name}.attention.query"][:, own]
                t = np.clip((q @ q.T + table) / 32.37, -1, 1)
                table = softmax(7.623 * (1.5 * t - 0.5 * t**3))
            heads.append(table @ norm(part) @ w[f"{name}.{part}.value"][:, own])
        if heads:
            x = x + affine(w, f"{name}.{part}.out", np.hstack(heads))
    return x + affine(w, f"{name}.mlp.down", act(affine(w, f"{name}.mlp.up", norm("mlp"))))


def network(w, inputs, odd):
    def block(name, x, dy):
        dx = 2 - dy if odd else dy
        padded = np.pad(x, ((dy, dy), (dx, dx), (0, 0)), "reflect")
        for row in range(0, len(padded), 4):
            for column in range(0, padded.shape[1], 4):
                tokens = padded[row : row + 4, column : column + 4]
                tokens[:] = window(w, name, tokens.reshape(16, -1)).reshape(tokens.shape)
        return padded[dy : dy + len(x), dx : dx + x.shape[1]]

    def merge(name, x):
        cells = np.dstack([x[0::2, 0::2], x[0::2, 1::2], x[1::2, 0::2], x[1::2, 1::2]])
        return np.clip(affine(w, name, cells), -2 * np.pi, 2 * np.pi)

    def expand(name, x):
        parts = np.split(affine(w, name, x), 4, 2)
        y = np.zeros((2 * len(x), 2 * x.shape[1], parts[0].shape[2]))
        y[0::2, 0::2], y[0::2, 1::2], y[1::2, 0::2], y[1::2, 1::2] = parts
        return y

    height, width, _ = inputs.shape
    x = np.pad(inputs, ((0, -height % 32), (0, -width % 32), (0, 0)), "reflect")
    first = block("encoder1", merge("embed", x), 2)
    second = block("encoder2", merge("merge1", first), 2)
    x = merge("merge2", second)
    for i, shift in enumerate((2, 0, 2, 0, 2, 0)):
        x = block(f"middle{i}", x, shift) if f"middle{i}.mlp.gain" in w else x
    x = block("decoder2", expand("expand2", x) + second, 0)
    x = block("decoder1", expand("expand1", x) + first, 0)
    return expand("head", x)[:height, :width]


AROUND = [(i, k) for k in (-1, 0, 1) for i in (-1, 0, 1)]


def detail(w, inputs, head):
    colour, news = inputs[..., :3], inputs[..., :3] - inputs[..., 6:9]
    ring = [(i, k) for k in range(-2, 3) for i in range(-2, 3) if (i or k) and abs(i * k) < 4]
    image = np.zeros((3 * len(colour), 3 * colour.shape[1], 3))
    for y, x in np.ndindex(colour.shape[:2]):
        seen = [at(colour, x + i, y + k) - colour[y, x] for i, k in ring]
        seen = np.hstack([*seen, *(at(news, x + i, y + k) for i, k in AROUND), head[y, x, 18:]])
        hidden = act(affine(w, "detail.second", act(affine(w, "detail.first", seen))))
        drawn = affine(w, "detail.out", hidden) + seen @ w["detail.direct"]
        cell = np.dstack(drawn.reshape(3, 3, 3))
        image[3 * y : 3 * y + 3, 3 * x : 3 * x + 3] = colour[y, x] + cell
    return image


def reduce_rows(image):
    weights, rows = np.array([-0.041348, 0.087289, 0.620214, 0.372129, -0.038285]), []
    for o in range(len(image) * 2 // 3):
        taps = image[np.clip(math.floor(1.5 * (o + 0.5)) + np.arange(-2, 3), 0, len(image) - 1)]
        total = np.tensordot(weights[::-1] if o % 2 else weights, taps, 1)
        rows.append(np.clip(total, taps.min(0), taps.max(0)))
    return np.array(rows)


def frame(weights, old, colour, motion, depth, jitter, size, hdr):
    """The output, and the pictures of the new state. `old` is an exported state, or None."""
    w = {key: value.astype(float) for key, value in weights.items()}
    c, j = np.where(np.isfinite(colour), colour, 0).astype(float), np.array(jitter)
    (height, width), canvas = c.shape[:2], np.array(size[::-1]) * 3 // 2
    s = canvas / (width, height)

    def t(light):
        return 0.36 * np.log10(np.maximum(1 + 100 * light, 1e-4)) if hdr else light

    def untone(y):
        return (10 ** (np.clip(y, 1e-4, 3) / 0.36) - 1) / 100 if hdr else y

    def valid(q):
        return old and 0 <= q[0] <= canvas[0] and 0 <= q[1] <= canvas[1]

    e = 0.23547 / max(np.clip(c @ [0.25, 0.5, 0.25], 0, 10000).mean(), 0.005) if hdr else 1
    e_old = float(old["exposure"][0]) if old else 1
    c = np.minimum(c, 32752 / e)

    inputs, moves = np.zeros((height, width, 20)), np.zeros((height, width, 3, 2))
    for y, x in np.ndindex(height, width):
        near = [(at(depth, x + i, y + k), at(motion, x + i, y + k)) for i, k in [(0, 0), *AROUND]]
        moves[y, x] = max(near, key=lambda n: n[0])[1], near[0][1], min(near, key=lambda n: n[0])[1]
        u, (m_a, m_c, _) = np.array([x, y]) + 0.5 - j, moves[y, x]
        inputs[y, x, :15] = np.tile(t(e * c[y, x]), 5)
        for slot, q in enumerate([*(s * (u + moves[y, x])), s * (u + j + m_c)], 1):
            if valid(q):
                history = t(e / e_old * untone(bilinear(old["reduced"], q / 2)))
                inputs[y, x, 3 * slot : 3 * slot + 3] = history
        if valid(s * (u + m_a)):
            inputs[y, x, 15:19] = bilinear(old["features"], u + m_a + old["jitter"])
        if old:
            change = math.hypot(*m_a - bilinear(old["motion"], u + m_a + old["jitter"]))
            inputs[y, x, 19] = 0.22357 * math.log(1 + 9.0451 * 540 / height * change)

    v = network(w, inputs, odd=bool(old) and not old["odd"][0])
    k = sigmoid(v[..., 6:10])
    features = (1 - k) * inputs[..., 15:19] + k * np.tanh(v[..., 2:6])
    sharp = detail(w, inputs, v) if "detail.direct" in w else None
    gates = sigmoid(v[..., [0, 1, 10, 0 if sharp is None else 17]])
    values = np.dstack([inputs[..., :3], gates, softmax(v[..., 11:14])])
    shapes = np.dstack([8 * sigmoid(v[..., 14:16]), np.tanh(0.078633 * v[..., 16])])

    kept, shown = np.zeros((2, canvas[1], canvas[0], 3))
    for row, column in np.ndindex(canvas[1], canvas[0]):
        centre = np.array([column, row]) + 0.5
        x, y = (centre / s + j).tolist()
        total, sums = 0, 0
        for px, py in ((math.floor(x - 0.5) + i, math.floor(y - 0.5) + k) for i, k in AROUND):
            (a, b, rho), dx, dy = at(shapes, px, py).tolist(), px + 0.5 - x, py + 0.5 - y
            weight = math.exp(-((a * dx) ** 2 + (b * dy) ** 2 + 2 * a * b * rho * dx * dy) / 2)
            total, sums = total + weight, sums + weight * at(values, px, py)
        fresh, (g_new, g_keep, g_show, g_sharp, *n) = sums[:3] / total, sums[3:] / total
        if sharp is not None:
            fresh = fresh + g_sharp * (bilinear(sharp, (3 * x, 3 * y)) - fresh)

        under = math.floor(x), math.floor(y)
        options = at(moves, *under)[0], bilinear(motion, (x, y)), at(moves, *under)[2]
        best = sorted(range(3), key=lambda i: -n[i])[:2]
        shares = np.array([min(max(1.1 * n[i] - 0.05, 0), 1) for i in best])
        shares = shares / shares.sum() if shares[1] / shares.sum() >= 1 / 255 else [1, 0]
        fetched = 0
        for share, q in zip(shares, (centre + s * options[i] for i in best), strict=True):
            found = catmull_rom(old["history"], q) if valid(q) else t(e_old * at(c, *under))
            fetched = fetched + share * found
        before, new = e / e_old * untone(fetched), untone(fresh)
        alpha = min(2.75301 * total * g_new, 1)
        kept[row, column] = before + (alpha + (1 - alpha) * g_keep) * (new - before)
        shown[row, column] = before + (alpha + (1 - alpha) * g_show) * (new - before)

    even = np.pad(kept, ((0, canvas[1] % 2), (0, canvas[0] % 2), (0, 0)), "edge")
    reduced = t((even[::2, ::2] + even[::2, 1::2] + even[1::2, ::2] + even[1::2, 1::2]) / 4)
    across = reduce_rows(np.clip(t(shown), 0, 2.45 if hdr else 1).swapaxes(0, 1))
    state = {"history": t(kept), "reduced": reduced, "features": features, "motion": moves[:, :, 0]}
    return untone(reduce_rows(across.swapaxes(0, 1))) / e, state
