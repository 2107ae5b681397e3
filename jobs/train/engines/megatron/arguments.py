"""From the flow's flags to a config that has passed Megatron's own checks."""

import argparse
import sys
from importlib.util import find_spec
from typing import Any

from megatron.training import argument_utils, arguments, global_vars

from jobs.contract.errors import Mistake
from jobs.contract.suggest import did_you_mean

_WITHOUT_TRANSFORMER_ENGINE = {
    "transformer-impl": "local",
    "no-persist-layer-norm": True,
    "no-masked-softmax-fusion": True,
    "no-rope-fusion": True,
    "sequence-parallel": False,
    "moe-grouped-gemm": False,
}


def has_transformer_engine() -> bool:
    return find_spec("transformer_engine") is not None


def fitted(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags, less what needs a package that isn't installed."""
    if not find_spec("fused_weight_gradient_mlp_cuda"):
        flags = flags | {"no-gradient-accumulation-fusion": True}
    return flags if has_transformer_engine() else flags | _WITHOUT_TRANSFORMER_ENGINE


def configure(flags: dict[str, Any]) -> Any:
    """Megatron's config for `WORLD_SIZE` ranks, which it also keeps in globals."""
    _refuse_unknown(flags)
    sys.argv[1:] = _words(flags)
    try:
        parsed = arguments.parse_and_validate_args(_raise_on_error)
        model = argument_utils.gpt_config_from_args(parsed)
        data = argument_utils.gpt_data_config_from_args(parsed)
        config = argument_utils.pretrain_cfg_container_from_args(parsed, model, data_cfg=data)
        global_vars.set_run_config(config)
    except (AssertionError, ValueError) as error:
        raise Mistake(f"Megatron refuses its flags: {error}\nSee train.overrides.") from error
    return config


def _words(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value is not False and value is not None:
            words.append(f"--{name}={value}")
    return words


def _refuse_unknown(flags: dict[str, Any]) -> None:
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser())
    known = [option.removeprefix("--") for option in parser._option_string_actions]
    for name in flags:
        if name not in known:
            raise Mistake(f"train.overrides: Megatron has no flag --{name}.{did_you_mean(name, known)}")


def _raise_on_error(parser: Any) -> Any:
    """Make the parser raise, in place of printing a usage message that is hundreds of lines long."""

    def error(message: str) -> None:
        raise ValueError(message)

    parser.error = error
    return parser
