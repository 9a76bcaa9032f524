"""`relume teach`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from relume.cli import console, options
from relume.errors import require
from relume.system import usable_cores


def teach(
    pairs: Path,
    /,
    *,
    output: options.Output,
    teacher: Annotated[Path | None, Parameter(show_default=False)] = None,
    gain: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=4))] = 2.8,
    steps: options.Count = 2200,
    seed: options.Seed = 0,
    backbone: str = "facebook/dinov2-small",
    device: str = "auto",
    threads: options.Threads = None,
) -> None:
    """Train a teacher on pairs, and write its pictures as a new set. Run it again to continue.

    Args:
        pairs: A folder made by `relume pairs`, or your own. With --teacher it needs only input/.
        output: The new set's folder, for `relume train`. The teacher goes into it too.
        teacher: A teacher that is trained already.
        gain: The targets hold the teacher's shadows to this power, and its added light to half it.
        steps: Of the teacher's training.
        seed: Decides its first weights and every batch.
        backbone: The DINOv2 model that it reads: a Hugging Face name or a folder.
        device: auto, cpu, or a PyTorch device such as cuda.
    """
    require("train", "torch", "transformers")
    from relume.backends.torch.device import using_threads
    from relume.training.config import TeacherRecipe
    from relume.training.data.pairs import PairSet
    from relume.training.runtime import process_group, tuned_cpu
    from relume.training.tasks.teacher import distil

    source = teacher or TeacherRecipe(steps=steps, seed=seed, backbone=backbone)
    given = PairSet.open(pairs)
    with tuned_cpu(), process_group(device) as group, using_threads(threads or usable_cores()):
        distil(given, output, source, gain=gain, device=group.device, progress=console.progress)
    console.say(f"Wrote {output}. Train on it with `relume train {output}`.")
