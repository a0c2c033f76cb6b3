"""What a user can say of imported tiles where their files do not."""

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import MICROSCOPE_MPP
from slidewise.engine.core.validation import setting, settings_class

UNITS = "Units, where the files do not state them"


@settings_class
class Units:
    """Each of these only fills a gap. What a file of the tool's states always comes first."""

    slide_mpp: float | None = setting(
        None,
        "Microns per pixel of slides that are not given, or that state no believable scale.",
        low=MICROSCOPE_MPP[0],
        high=MICROSCOPE_MPP[1],
        panel=UNITS,
    )
    patch_size: int | None = setting(
        None,
        "The --patch_size that CLAM was run with, if its files of patches are lost.",
        low=1,
        high=8192,
        panel=UNITS,
    )
    patch_level: int | None = setting(
        None, "The --patch_level that CLAM was run with, if its files of patches are lost.", low=0, high=32, panel=UNITS
    )
    tile_microns: float | None = setting(
        None, "The `microns` that STAMP 1 was run with, if its info.json is lost.", low=1, high=100_000, panel=UNITS
    )

    def __post_init__(self) -> None:
        if (self.patch_size is None) != (self.patch_level is None):
            raise SlidewiseError(
                "Give both --patch-size and --patch-level, as CLAM was run. Its defaults are 256 and 0."
            )
