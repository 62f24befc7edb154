"""Decides when to tell the recorder which tensors are parameters, gradients and so on.

A list costs milliseconds, so it is made while the model is set up, in the first steps, and then
ever more rarely. The analyzer carries what it learns from those steps over to the others.
"""

from __future__ import annotations

import functools
import gc
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

from . import compiler, native, tensors
from .native import Role, Signal

# Lists may take this much CPU time, and then this share of the time that the program has run.
FREE_SECONDS = 2.0
SHARE_OF_TIME = 0.002
FIRST_PASSES = 4

Objects = weakref.WeakValueDictionary[int, Any]


class Surveyor:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.modules, self.optimizers, self.loaders = Objects(), Objects(), Objects()
        # The modules that are younger than the last list.
        self.unnamed = Objects()
        self.backward_passes = self.optimizer_steps = self.depth = 0
        self.began, self.spent_seconds = time.monotonic(), 0.0
        self.written: dict[object, int] = {}
        self.has_failed = False

    def watch(self) -> None:
        """Wraps the methods that set a model up. Those that run it are left alone."""
        torch = self.torch
        for owner, name, after in [
            (torch.nn.Module, "__init__", self.note_module),
            (torch.nn.Module, "__setstate__", self.note_module),
            (torch.nn.Module, "_apply", self.note_move),
            (torch.nn.Module, "train", self.note_mode),
            (torch.optim.Optimizer, "__init__", self.note_optimizer),
            (torch.utils.data.DataLoader, "__init__", self.note_loader),
        ]:
            self.wrap(owner, name, after)
        os.register_at_fork(after_in_child=self.written.clear)

    def wrap(self, owner: type, name: str, after: Callable[[Any], None]) -> None:
        original, is_compiling = getattr(owner, name), compiler.is_compiling(self.torch)
        after = compiler.hidden(self.torch, after)
        # These call themselves for each child, and only the outermost call counts.
        nests = name in ("_apply", "train")

        @functools.wraps(original)
        def method(own: Any, /, *arguments: Any, **options: Any) -> Any:
            if is_compiling():
                return original(own, *arguments, **options)
            self.depth += nests
            try:
                result = original(own, *arguments, **options)
            finally:
                self.depth -= nests
            if not (nests and self.depth):
                after(own)
            return result

        setattr(owner, name, compiler.uncompiled(self.torch, method))

    def begin_trace(self) -> None:
        """A recording may start after the model was built."""
        self.written.clear()
        self.backward_passes = self.optimizer_steps = 0
        torch = self.torch
        kinds = {
            torch.nn.Module: self.modules,
            torch.optim.Optimizer: self.optimizers,
            torch.utils.data.DataLoader: self.loaders,
        }
        wanted = tuple(kinds)
        for found in [own for own in gc.get_objects() if issubclass(type(own), wanted)]:
            next(known for kind, known in kinds.items() if isinstance(found, kind))[id(found)] = (
                found
            )
        self.survey()

    def note_module(self, module: Any) -> None:
        self.modules[id(module)] = self.unnamed[id(module)] = module

    def note_move(self, module: Any) -> None:
        self.modules[id(module)] = module
        self.survey()

    def note_mode(self, _: Any) -> None:
        if self.unnamed:
            self.survey()

    def note_optimizer(self, optimizer: Any) -> None:
        self.optimizers[id(optimizer)] = optimizer
        self.backward_passes = self.optimizer_steps = 0
        self.written.pop(Role.OPTIMIZER, None)
        self.survey()

    def note_loader(self, loader: Any) -> None:
        self.loaders[id(loader)] = loader

    def before_backward(self, outputs: Any) -> None:
        if is_due(self.backward_passes):
            self.survey(outputs=outputs)

    def after_backward(self) -> None:
        if is_due(self.backward_passes):
            self.survey(with_gradients=True)
        self.backward_passes += 1

    def after_optimizer(self) -> None:
        if is_due(self.optimizer_steps):
            self.survey()
        self.optimizer_steps += 1

    def at_failure(self) -> None:
        self.survey(with_gradients=True, is_urgent=True)

    def survey(
        self, outputs: Any = None, with_gradients: bool = False, is_urgent: bool = False
    ) -> None:
        allowed_seconds = FREE_SECONDS + SHARE_OF_TIME * (time.monotonic() - self.began)
        is_affordable = self.spent_seconds < allowed_seconds * (2 if is_urgent else 1)
        if self.has_failed or not is_affordable or not native.signal(Signal.WANTED):
            return
        start = time.thread_time()
        try:
            # A subclass of Tensor must not take these for calls of the program's.
            with self.torch._C.DisableTorchFunction():
                self.write_lists(outputs, with_gradients)
        except Exception as error:
            # Another thread may have changed a model meanwhile, which the next list will not mind.
            self.has_failed = "during iteration" not in str(error)
            if self.has_failed:
                native.warn(f"the roles of tensors will be inferred from here on: {error!r}")
        self.spent_seconds += time.thread_time() - start

    def write_lists(self, outputs: Any, with_gradients: bool) -> None:
        torch = self.torch
        modules = tensors.with_paths(list(self.modules.values()))
        if self.unnamed:
            # A new model's tensors may well have the addresses of the one before it.
            self.written.clear()
            self.unnamed.clear()
        paths = "\n".join(f"{id(module)}\t{tensors.field(path)}" for module, path in modules)
        if self.is_new("modules", paths):
            native.send("modules", paths)

        optimizers = [own for own in self.optimizers.values() if hasattr(own, "param_groups")]
        weights = tensors.parameters(modules, "_parameters") + tensors.optimized(optimizers)
        fixed = weights + tensors.parameters(modules, "_buffers")
        datasets = [vars(loader).get("dataset") for loader in self.loaders.values()]
        for role, named in [
            (Role.PARAMETERS, fixed),
            (Role.OPTIMIZER, tensors.states(torch, optimizers, weights)),
            (Role.INPUTS, [own for each in datasets for own in tensors.data(torch, each)]),
        ]:
            text = tensors.lines(torch, named)
            if self.is_new(role, text):
                native.send("tensors", text, role)
        if with_gradients:
            native.send("tensors", tensors.lines(torch, tensors.gradients(weights)), Role.GRADIENTS)
        if outputs is not None and hasattr(torch._C._autograd.SavedTensor, "data"):
            text = tensors.lines(torch, tensors.saved(torch, outputs), without=fixed)
            native.send("tensors", text, Role.ACTIVATIONS)

    def is_new(self, subject: object, text: str) -> bool:
        digest = hash(text)
        is_same = self.written.get(subject) == digest
        self.written[subject] = digest
        return not is_same


def is_due(number: int) -> bool:
    """The first few, and then a pair at each power of two, since a GAN's round has two passes."""
    pair = number & ~1
    return number < FIRST_PASSES or (pair >= 16 and not pair & (pair - 1))
