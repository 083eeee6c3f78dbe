"""Follow one rank's training loop through torch's hooks, and collect the evidence."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from torchkeel.contract._audit.optimizers import held_by
from torchkeel.contract._upstream import hooks, modules, values
from torchkeel.contract._watch import models
from torchkeel.contract._watch.evidence import Evidence
from torchkeel.contract._watch.steps import Stepped, steps_as_torch_does


class Recorder:
    """A `hooks.Listener`. It calls `finish` after the last step, or after a fault of its own."""

    def __init__(
        self,
        steps: int,
        given: tuple[Sequence[nn.Module], Sequence[Any]],
        finish: Callable[[], None],
        group_started: Callable[[], None],
        group_ending: Callable[[], None],
    ) -> None:
        self._last_step, (self._models, self._optimizers) = steps, given
        self._finish, self.group_started, self.group_ending = finish, group_started, group_ending
        self.evidence = Evidence()
        self._ran: weakref.WeakValueDictionary[int, nn.Module] = self.evidence.ran
        self._built: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._newly_ran: set[int] = set()
        self._known: set[int] = set()
        self._stepping: Stepped | None = None
        self._surveyed = self._survey_again = False

    def module_built(self, module: nn.Module) -> None:
        self._built[id(module)] = module

    def module_ran(self, module: nn.Module, inputs: object, output: object) -> None:
        if torch.is_grad_enabled() and dist.is_initialized():
            self.evidence.inputs.module_ran(module, inputs)
        if self.evidence.markers.modules:
            self.evidence.markers.module_ran(module)
        if id(module) in self._ran:
            return
        # Evaluation does not count, and nor does an expert that was given no tokens.
        trains = torch.is_grad_enabled() or module.training or hooks.inside_function()
        if trains and not (type(output) is Tensor and not output.numel()):
            self._ran[id(module)] = module
            self._newly_ran.add(id(module))

    def before_backward(self) -> None:
        self.evidence.clipping.before_backward()
        self.evidence.inputs.before_backward()
        with values.unobserved():
            self.evidence.note_leftovers()
            self.evidence.carry_over.before_backward()

    def after_backward(self) -> None:
        with values.unobserved():
            self.evidence.note_leftovers()
            self.evidence.carry_over.after_backward()

    def clipped(self, parameters: list[Tensor], limit: float) -> None:
        self.evidence.clipping.clipped(parameters, limit)
        with values.unobserved():
            self.evidence.carry_over.clipped(parameters)

    def unscaling(self, optimizer: Optimizer, scale: Tensor) -> None:
        self.evidence.clipping.unscaling(held_by([optimizer]), scale)

    def emptied(self, module: nn.Module, recurse: bool) -> None:
        with values.unobserved():
            self.evidence.markers.write(module, recurse)

    def ignored_by_fsdp(self, owners: list[nn.Module], ignored: set[Tensor]) -> None:
        self.evidence.ignored_by_fsdp.update(
            (id(owner), name)
            for owner in owners
            for name, tensor in modules.parameters(owner)
            if tensor in ignored
        )

    def compiled(self) -> None:
        self.evidence.compiled = True

    def failed(self, error: Exception) -> None:
        self.evidence.failure = f"{type(error).__name__}: {error}".partition("\n")[0]
        self._finish()

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        evidence, parameters = self.evidence, held_by([optimizer])
        self._stepping = None
        if not self._is_ours(optimizer, parameters):
            return
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            evidence.clipping.unscaling(parameters, scale)  # A fused optimizer unscales by itself.
        if not self._is_real(optimizer, parameters, has_closure):
            return
        self._stepping = evidence.steps.start(optimizer, parameters)
        if self._has_newcomers() or not self._known.issuperset(map(id, parameters)):
            self._survey()
            # With a closure, as in Lightning, the forward and the backward are still to come.
            self._survey_again = has_closure
        with values.unobserved():
            evidence.weights.before_step(parameters)
            evidence.rounding.before_step(parameters)
            if not steps_as_torch_does(optimizer):
                evidence.carry_over.before_foreign_step(parameters)
            if not has_closure:
                self._read_gradients(parameters)

    def after_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if (stepped := self._stepping) is None or stepped.optimizer() is not optimizer:
            return
        evidence, parameters = self.evidence, stepped.parameters
        if self._survey_again:
            self._survey_again = False
            self._survey(search=not evidence.covers(parameters))
        with values.unobserved():
            if has_closure:
                self._read_gradients(parameters)
            if self._surveyed or not stepped.steps:
                evidence.note_idle(parameters)
                self._surveyed = False
            evidence.weights.after_step(parameters)
            evidence.rounding.after_step(optimizer)
            evidence.rounding.excuse_noise(evidence.slots)
            evidence.carry_over.after_step(parameters)
        evidence.clipping.after_step(parameters)
        evidence.inputs.after_step()
        evidence.steps.finish(stepped)
        if evidence.steps.count >= self._last_step:
            self._finish()

    def _is_ours(self, optimizer: Optimizer, parameters: list[Tensor]) -> bool:
        """Trainers wrap optimizers, so one that was given is known by its parameters."""
        if not self._optimizers or id(optimizer) in self.evidence.steps.current:
            return True
        own = [*held_by(self._optimizers), *(t for m in self._models for t in m.parameters())]
        return not set(map(id, own)).isdisjoint(map(id, parameters))

    def _is_real(self, optimizer: Optimizer, parameters: list[Tensor], has_closure: bool) -> bool:
        if (overflow := getattr(optimizer, "found_inf", None)) is not None and overflow:
            return False
        # torch.distributed.checkpoint steps on zeros, to create the state that it then loads.
        if has_closure or self.evidence.clipping.backwards:
            return True
        grads = [tensor.grad for tensor in parameters if tensor.grad is not None]
        with values.unobserved():
            return not grads or any(values.nonzero(grads))

    def _has_newcomers(self) -> bool:
        """Whether a module that joined late has a gradient, such as a head in no optimizer."""
        keys, self._newly_ran = self._newly_ran, set()
        return not self._models and any(
            id(tensor) not in self._known and models.has_grad(tensor)
            for key in keys
            if (module := self._ran.get(key)) is not None
            for _, tensor in modules.parameters(module)
        )

    def _survey(self, search: bool = True) -> None:
        evidence = self.evidence
        optimized = evidence.steps.held()
        roots = self._models or evidence.roots
        if search and not self._models:
            roots = models.find(optimized, self._built, self._ran)
        evidence.survey(list(roots))
        self._surveyed = True
        self._known |= {*map(id, optimized), *(id(slot.tensor) for slot in evidence.slots)}

    def _read_gradients(self, parameters: list[Tensor]) -> None:
        self.evidence.note_gradients(parameters)
        self.evidence.carry_over.at_step(parameters)
