"""The optimizers of the recipes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fcdn_edge.model.layers import LOGITS_LEVEL
from fcdn_edge.model.network import Network
from fcdn_edge.train.distributed import has_native_bf16
from fcdn_edge.train.teacher_network import TeacherNetwork

TEACHER_DECODER_LR = 1e-3
TEACHER_BACKBONE_LR = (
    8e-5  # Of the last layer. Each earlier layer's is TEACHER_LAYER_DECAY times it.
)
TEACHER_LAYER_DECAY = 0.8


class Float32Muon(torch.optim.Muon):
    """Muon with its Newton-Schulz iteration in FP32, which is much faster than emulated BF16."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update each matrix that has a gradient, with Nesterov momentum."""
        (group,) = self.param_groups
        linear, cubic, quintic = group["ns_coefficients"]
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            momentum = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 1 - group["momentum"])
            update = matrix.grad.lerp(momentum, group["momentum"])
            aspect_ratio = matrix.shape[0] / matrix.shape[1]
            x = update.T if aspect_ratio > 1 else update
            x = x / x.norm().clamp(min=group["eps"])
            for _ in range(group["ns_steps"]):
                gram = x @ x.T
                polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
                x = torch.addmm(x, polynomial, x, beta=linear)
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            learning_rate = group["lr"] * max(1, aspect_ratio) ** 0.5
            matrix.sub_(x.T if aspect_ratio > 1 else x, alpha=learning_rate)


class Optimizer:
    """Updates the trainable parameters of `network`, which must be on its final device.

    With `use_muon`, Muon updates the convolution kernels between the stem and the heads, and AdamW
    updates the other parameters. Otherwise RMSprop updates all of them, as in the paper. A
    TeacherNetwork always uses AdamW, with clipped gradients.
    """

    def __init__(self, network: Network | TeacherNetwork, use_muon: bool) -> None:
        self.network = network
        self.parameters = [item for item in network.parameters() if item.requires_grad]
        # Muon accepts only matrices, so it gets 2D views that share the kernels' memory.
        self.kernel_views: dict[Tensor, Tensor] = {}
        self.optimizers: list[torch.optim.Optimizer]
        capturable = self.parameters[0].is_cuda
        if isinstance(network, TeacherNetwork):
            groups = _group_teacher_parameters(network)
            self.optimizers = [
                torch.optim.AdamW(groups, weight_decay=0.02, fused=True, capturable=capturable)
            ]
        elif use_muon:
            for layer in network.layers[1:]:
                if layer.has_weight and layer.target.level != LOGITS_LEVEL:
                    kernel = network.get_conv_layer(layer).conv.weight
                    self.kernel_views[kernel] = kernel.detach().view(len(kernel), -1)
            others = [item for item in self.parameters if item not in self.kernel_views]
            has_bf16 = has_native_bf16(self.parameters[0].device)
            muon_type = torch.optim.Muon if has_bf16 else Float32Muon
            self.optimizers = [
                muon_type(self.kernel_views.values(), 0.015, 0.025, momentum=0.9),
                torch.optim.AdamW(
                    others, 3e-3, (0.9, 0.99), weight_decay=0.0, fused=True, capturable=capturable
                ),
            ]
        else:
            self.optimizers = [
                torch.optim.RMSprop(
                    self.parameters, 1e-3, 0.9, 1e-6, weight_decay=1e-4, capturable=capturable
                )
            ]
        self.previous_values = [torch.empty_like(parameter) for parameter in self.parameters]

    @torch.no_grad()
    def step(self, lr_factor: Tensor) -> None:
        """Apply the gradients at the scalar `lr_factor` times the base rates, then clear them.

        A CUDA graph cannot contain Muon with a variable learning rate. Every update is linear in
        the rate, so the optimizers step at their base rates and the update is then scaled.
        """
        if isinstance(self.network, TeacherNetwork):
            nn.utils.clip_grad_norm_(self.parameters, 1.0)
        for kernel, view in self.kernel_views.items():
            view.grad = None if kernel.grad is None else kernel.grad.reshape(view.shape)
        values: list[Tensor] = list(self.parameters)
        torch._foreach_copy_(self.previous_values, values)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        torch._foreach_sub_(values, self.previous_values)
        torch._foreach_mul_(values, lr_factor)
        torch._foreach_add_(values, self.previous_values)
        self.network.zero_grad()

    def get_state_dicts(self) -> list[dict[str, Any]]:
        """Return the state dict of each PyTorch optimizer."""
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_state_dicts(self, state_dicts: list[dict[str, Any]]) -> None:
        """Load the result of `get_state_dicts`. Raise ValueError if it fits other parameters.

        The stored hyperparameters are not loaded, because they depend on the step and the device.
        """
        for optimizer, state_dict in zip(self.optimizers, state_dicts, strict=True):
            groups = [
                {**group, "params": stored_group["params"]}
                for group, stored_group in zip(
                    optimizer.param_groups, state_dict["param_groups"], strict=True
                )
            ]
            optimizer.load_state_dict({**state_dict, "param_groups": groups})


def _group_teacher_parameters(network: TeacherNetwork) -> list[dict[str, Any]]:
    """Return the parameter groups of `network`, with lower rates for earlier backbone layers."""
    groups = [{"params": list(network.decoder.parameters()), "lr": TEACHER_DECODER_LR}]
    for distance, layer in enumerate(reversed(network.get_trainable_layers())):
        learning_rate = TEACHER_BACKBONE_LR * TEACHER_LAYER_DECAY**distance
        groups.append({"params": list(layer.parameters()), "lr": learning_rate})
    return groups
