"""The `HfQuantizer` that integrates bitlane into `from_pretrained`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from transformers.quantizers import HfQuantizer

from ..distributed import ExpertParallel
from ..errors import ArgumentError
from ..nn import Experts, PackedModule
from ..nn._fused_linear import find_quantized_layers
from . import _attention, _guard_skipping, _hub_kernels, _routers
from ._loading import CheckpointLoader
from ._scheme import Scheme


def _spans_all_ranks(module: torch.nn.Module) -> bool:
    return isinstance(module, ExpertParallel) and 1 < module.ranks == dist.get_world_size()


class Quantizer(HfQuantizer):
    requires_calibration = True  # Prevents transformers from quantizing on load.
    quantization_config: Scheme

    def __init__(
        self, scheme: Scheme, make_experts: Callable[..., Experts] = Experts, **options: Any
    ) -> None:
        super().__init__(scheme, **options)
        self._make_experts: Callable[..., Experts] | None = make_experts
        self._loader: CheckpointLoader | None = None

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        devices = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in devices or ("cpu" in devices and len(devices) > 1):
            raise ArgumentError(
                f"device_map must not offload a quantized model, got {sorted(devices)}. "
                "With 'auto', the model does not fit the GPUs"
            )

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """Counts an empty module's weights as its only buffer's size, for `device_map="auto"`."""
        owner = model.get_submodule(param_name.rpartition(".")[0])
        if isinstance(owner, PackedModule) and owner.layout is None:
            return sum(weight.get_stored_size() for weight in owner.fused_weights)
        return param.element_size()

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **_: Any
    ) -> None:
        if not checkpoint_files:
            raise ArgumentError("a quantized checkpoint must come from files, got a state_dict")
        if getattr(model.config, "distributed_config", None) is not None:
            raise ArgumentError(
                "distributed_config must be None. For expert parallelism, give expert_group to "
                "bitlane.transformers.from_pretrained"
            )
        layout, make_experts = self.quantization_config.layout, self._make_experts or Experts
        self._loader = CheckpointLoader(model, checkpoint_files, layout, make_experts)
        _hub_kernels.disable_hub_kernels(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        # Open files and process groups would prevent copying the model.
        loader, self._loader, self._make_experts = self._loader, None, None
        if loader is not None:
            loader.load_quantized_weights()
            self.quantization_config.loaded_layers = set(find_quantized_layers(model))
        for module in model.modules():
            if isinstance(module, PackedModule):
                module.quantizes_activations = self.quantization_config.quantizes_activations
        _hub_kernels.restore_hub_kernels(model)
        _routers.fuse_routers(model)
        _attention.enable_grouped_query_attention(model)
        _guard_skipping.enable_guard_skipping(model)
        if hasattr(model, "generate") and any(map(_spans_all_ranks, model.modules())):
            # A rank that has finished generating must still run its experts for the other ranks.
            model.generate = partial(model.generate, synced_gpus=True)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True
