"""What can be set."""

from reid_nas.config_files import Overrides, flattened, load_config
from reid_nas.results import Result
from reid_nas.spec.reference import meaning_of, purposes
from reid_nas.system.files import PathLike


def describe_config(config: PathLike = "cpu", *, overrides: Overrides | None = None) -> Result:
    """List the presets, and every config key with its value.

    Args:
        config: A preset's name or a YAML file.
        overrides: Config values by dotted key, which take the place of its own.

    Returns:
        `presets`, with what each is for, and `keys`, each with its `value` and `meaning`.
    """
    values = flattened(load_config(config, overrides))
    keys = {key: {"value": value, "meaning": meaning_of(key)} for key, value in values.items()}
    return {"presets": purposes(), "keys": keys}
