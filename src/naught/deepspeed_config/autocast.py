"""The section `torch_autocast`, for a caller that runs the model's forward pass itself."""

from __future__ import annotations

from naught.deepspeed_config.keys import DTYPE, members
from naught.deepspeed_config.reader import Settings
from naught.deepspeed_config.values import checked, flag
from naught.errors import ConfigError, suggestion

SECTION = "torch_autocast"
_KEYS = ("enabled", "dtype", "lower_precision_safe_modules")  # the last chooses the dtype of the traffic


def dtype_of(settings: Settings) -> str | None:
    """Return "bf16" or "fp16" if the forward pass runs under `torch.autocast`."""
    try:
        section = dict(members(SECTION, dict(members("", settings.document)).get(SECTION, {})))
        for key in (key for key in section if key not in _KEYS):
            raise ConfigError(f"{SECTION}.{key} is not a DeepSpeed key.{suggestion(key, _KEYS) or ' Remove it.'}")
        if checked(f"{SECTION}.enabled", flag, section.get("enabled", False)) is not True:
            return None
        dtype = checked(f"{SECTION}.dtype", DTYPE, section.get("dtype", "auto"))
        if dtype != "bf16" and not dtype == settings.fields.get("precision") == "fp16":
            raise ConfigError(
                f'{SECTION} needs "dtype": "bfloat16", or else "float16" together with fp16.enabled, which brings the '
                "loss scale."
            )
    except ConfigError as error:
        raise ConfigError(f"{settings.origin}: {error}") from None
    return dtype
