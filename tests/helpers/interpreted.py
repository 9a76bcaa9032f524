"""Triton's interpreter, made to show what it would hide: FP8's rounding, stray addresses, races."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from relume.backends.triton import engine, tuning
from relume.backends.triton.launch import TESTED, Launch, Target
from relume.backends.triton.program import Weights

_TYPES = {
    tl.float32: (torch.float32, np.float32),
    tl.float16: (torch.float16, np.float16),
    tl.float8e4nv: (torch.float8_e4m3fn, np.uint8),
    tl.float8e4b8: (torch.float8_e4m3fnuz, np.uint8),
}


def _convert_float(values, source, target, _rounding):
    """As NVIDIA's cvt.rn.satfinite. The interpreter's own neither saturates nor carries."""
    tensor = torch.from_numpy(np.array(values)).view(_TYPES[source][0]).float()
    if target == tl.float8e4nv:
        tensor = tensor.clamp(-448, 448)
    return (
        tensor.to(_TYPES[target][0]).contiguous().view(torch.uint8).numpy().view(_TYPES[target][1])
    )


def correct(patch):
    """Also faster: the language is patched once a launch, and not at every call."""
    patch_language, start, patched = (
        interpreter._patch_lang,
        interpreter.GridExecutor.__call__,
        set(),
    )

    def call(self, *arguments, **options):
        module = self.fn.__module__
        if module not in patched and not module.startswith("relume"):
            patched.add(module)
            patch_language(self.fn)
        return self.rewrite()(*arguments, **options)

    def launch(self, *arguments, **options):
        patched.clear()
        return start(self, *arguments, **options)

    patch.setattr(interpreter.InterpretedFunction, "__call__", call)
    patch.setattr(interpreter.GridExecutor, "__call__", launch)
    patch.setattr(interpreter, "_convert_float", _convert_float)
    patch_core = interpreter._patch_lang_core

    def mend(language, scope):
        """Triton 3.6 cannot interpret AMD's FP8, nor loops of a given length from NumPy 2.4 on."""
        patch_core(language, scope)
        to_ir = tl.dtype.to_ir
        scope.set_attr(tl.dtype, "to_ir", lambda s, b: s if s.is_fp8e4b8() else to_ir(s, b))
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))

    patch.setattr(interpreter, "_patch_lang_core", mend)


def imitate(patch, target, choice=0):
    """Engines get that GPU's types, and each kernel the tiles at that place in its list."""
    patch.setattr(engine, "target_of", lambda _: TESTED[target])
    if choice is not None:
        chosen = lambda options, _: {s: tiles[choice] for s, tiles in options.items()}  # noqa: E731
        patch.setattr(tuning, "remembered", chosen)


def fuse_up_to(patch, width):
    patch.setattr(Target, "widest_fused", lambda *_: width)


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument


def _joined(accesses):
    addresses = np.concatenate([at for at, _ in accesses])
    return addresses, np.repeat([p for _, p in accesses], [len(at) for at, _ in accesses])


def police(patch):
    """Fail a launch that leaves its tensors, or where one program touches another's output."""
    builder, run = interpreter.interpreter_builder, Launch.run
    load, store = builder.create_masked_load, builder.create_masked_store
    spans, constant, reads, writes = [], [], [], []

    def note(accesses, pointers, mask):
        at = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if at.size:
            low, high = int(at.min()), int(at.max())
            span = next((s for s in spans if s[0] <= low and high < s[1]), None)
            assert span, "an address is outside every argument"
            if accesses is writes or span not in constant:
                accesses.append((at, hash(builder.grid_idx)))

    def span_of(tensor):
        assert tensor.is_contiguous()
        return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes

    def checked(self, tiles, **options):
        spans[:] = map(span_of, _tensors(self.arguments))
        constant[:] = map(span_of, _tensors(a for a in self.arguments if isinstance(a, Weights)))
        reads.clear(), writes.clear()
        run(self, tiles, **options)
        written, writers = _joined(writes)
        order = written.argsort()
        written, writers = written[order], writers[order]
        assert np.diff(written).all(), f"{self.shape} writes a value twice"
        read, readers = _joined(reads)
        found = np.searchsorted(written, read).clip(max=len(written) - 1)
        assert not ((written[found] == read) & (writers[found] != readers)).any(), "a race"

    patch.setattr(
        builder, "create_masked_load", lambda p, m, *r: note(reads, p, m) or load(p, m, *r)
    )
    patch.setattr(
        builder, "create_masked_store", lambda p, v, m, *r: note(writes, p, m) or store(p, v, m, *r)
    )
    patch.setattr(Launch, "run", checked)
