"""`relume convert`"""

from typing import Annotated, Literal

from cyclopts import Parameter

from relume.cli import console, options
from relume.models.convert import Form, convert_weights


def convert(
    weights: str,
    /,
    *,
    output: options.Output,
    to: Annotated[Form | None, Parameter(show_default=False)] = None,
    precision: Annotated[Literal["float", "fp8"] | None, Parameter(show_default=False)] = None,
    overwrite: bool = False,
) -> None:
    """Write weights as a Relume model, as NVIDIA's packed records, or as ONNX.

    Args:
        weights: A shipped model's name, or any file or folder that `relume inspect` reads.
        output: NAME.safetensors (a Relume model), NAME.bin (a resource of records) or NAME.onnx.
        to: The form to write, whatever the output's name. opendlss is a folder.
        precision: For ONNX. By default what the model was trained for.
        overwrite: Replace the output if it is an existing file.
    """
    model, form = convert_weights(
        weights, output, form=to, precision=precision, overwrite=overwrite
    )
    console.say(f"Wrote {output} ({model.name}, {form}).")
