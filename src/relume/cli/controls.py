"""The flags that set `Controls`."""

from dataclasses import dataclass

from cyclopts import Parameter

from relume.frame.controls import Controls


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ControlFlags:
    """
    Args:
        intensity: Strength of the whole edit, 0 to 2.
        tone: Strength of broad light and shade, 0 to 1.
        structure: Strength of fine relief, 0 to 1.
    """

    intensity: float = 1.0
    tone: float = 1.0
    structure: float = 1.0

    def controls(self) -> Controls:
        return Controls(intensity=self.intensity, tone=self.tone, structure=self.structure)
