"""A built-in operator with other CUDA source, macros, launch shape or CPU functions."""

from __future__ import annotations

import fnmatch
import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import rtkernels
from rtkernels.lab._inputs import built_in_name
from rtkernels.lab._resources import compile_now
from rtkernels.lab._scope import Scope
from rtkernels.lab._sources import Source, explained
from rtkernels.ops.declaration import kernel_pass
from rtkernels.ops.plain_forms import PlainForm
from rtkernels.ops.tuning import defaults, launch_table
from rtkernels.runtime import route
from rtkernels.runtime.cuda.launch import CompileError
from rtkernels.runtime.cuda.source import assemble, paths
from rtkernels.runtime.emulator import KernelFault
from rtkernels.runtime.host import Host
from rtkernels.verify.record import Kernels
from rtkernels.verify.records import functions, record_of


def _with(host: Host, backend: str, changes: route.Overrides) -> Host:
    other = object.__new__(type(host))
    for slot in Host.__slots__:
        setattr(other, slot, getattr(host, slot))
    other.backend, other.variant = backend, changes
    return other


def _kernel_files(kernels: Kernels) -> list[str]:
    return sorted(fnmatch.filter(paths(), kernels.files))


def _by_file(source: Any, kernels: Kernels) -> dict[str, str]:
    if isinstance(source, Mapping):
        if not all(isinstance(text, str) for text in source.values()):
            raise TypeError("source maps file names to something that is not text")
        return {file: str(text) for file, text in source.items()}
    if isinstance(source, (list, tuple)):
        return {file: text for item in source for file, text in _by_file(item, kernels).items()}
    if isinstance(source, Source):
        return {source.file: str(source)}
    if not isinstance(source, str):
        raise TypeError(
            f"source is a {type(source).__name__}; expected text, or a dict from file name to text"
        )
    names = [file.removesuffix(".cu") for file in _kernel_files(kernels)]
    found = {f"{name}.cu": source for name in names if re.search(rf"\b{name}\s*\(", source)}
    if not found:
        raise ValueError(f"source defines none of {', '.join(names)}; pass a header as {{file name: text}}")
    return found


def _refuse_what_has_no_effect(function: str, kernels: Kernels, changes: route.Overrides) -> None:
    text = "".join(assemble(file, {}, changes.sources) for file in _kernel_files(kernels))
    files = sorted(set(re.findall(r'^#line 1 "(.+)"', text, re.MULTILINE)))
    for file in changes.sources:
        if file not in files:
            raise ValueError(f"{function} does not use {file}; its files are {', '.join(files)}")
    for macro in changes.macros:
        if not re.search(rf"\b{re.escape(macro)}\b", text):
            raise ValueError(f"the source of {function} never mentions the macro {macro!r}")
    names = [name for name in defaults() if name.startswith(kernels.launch_prefixes)]
    for name in changes.tuning:
        if name not in names:
            raise ValueError(f"unknown launch parameter {name!r}; expected one of {', '.join(names)}")
    launch_table(changes)


def _cpu_passes(
    operator: str, kernels: Kernels, **given: Any
) -> dict[str, tuple[PlainForm, Callable[..., Any]]]:
    """By the pass that it replaces, each of the user's functions and the form that it takes."""
    found = {}
    for which, function in given.items():
        if function is None:
            continue
        if which not in kernels.plain_forms:
            raise ValueError(f"{operator} takes no {which} function, only changes to its CUDA side")
        form = kernels.plain_forms[which]
        try:
            inspect.signature(function).bind(*form.parameters.split(", "))
        except TypeError:
            raise TypeError(f"{which} must be a function of ({form.parameters})") from None
        found[form.replaces] = form, function
    return found


class Variant(Scope):
    """A built-in operator, changed. Call it as you would the operator, or put a model in `with variant:`.

    On CPU arrays a variant runs its CPU functions if it has any, and else its CUDA source.

    Args:
        operator: a public function, such as `rtkernels.ms_deform_attn`.
        source: edited text from `lab.source`, a list of such, or a dict from file name to text.
        macros: definitions to add or override.
        launch: launch parameters to override; `variant.launch` lists them.
        forward, backward: Numba functions that take the place of the CPU kernels. See docs/lab.md.
        name: what tables call it.
    """

    __module__ = "rtkernels.lab"  # the name that pickles store
    _kind = "Variant"

    def __init__(
        self,
        operator: Callable[..., Any] | str,
        source: str | list[str] | Mapping[str, str] | None = None,
        *,
        macros: Mapping[str, object] | None = None,
        launch: Mapping[str, int] | None = None,
        forward: Callable[..., Any] | None = None,
        backward: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> None:
        self._define(operator, source, macros, launch, forward, backward, name)
        if self._changes.sources or macros:
            self._compile_changed_kernels()

    @classmethod
    def _rebuilt(cls, **arguments: Any) -> Variant:
        variant = cls.__new__(cls)
        variant._define(**arguments, name=None)
        return variant

    def _define(
        self, operator: Any, source: Any, macros: Any, launch: Any, forward: Any, backward: Any, name: Any
    ) -> None:
        function = built_in_name(operator)
        if function is None:
            raise TypeError(f"operator is {operator!r}; expected one of rtkernels' {', '.join(functions())}")
        kernels = record_of(function).kernels
        sources = {} if source is None else _by_file(source, kernels)
        self._operator, self._forward, self._backward = function, forward, backward
        self._changes = route.Overrides(sources, dict(macros or {}), dict(launch or {}))
        _refuse_what_has_no_effect(function, kernels, self._changes)
        self._changes_cuda = bool(sources or macros or launch)
        self._cpu_passes = _cpu_passes(function, kernels, forward=forward, backward=backward)
        package = f"rtkernels.ops.{kernels.package}"
        passes = {f"{package}.{x}": partial(self._run_pass, package, x) for x in kernels.passes}
        texts = {macro: x if isinstance(x, int) else str(x) for macro, x in self._changes.macros.items()}
        arguments = {"operator": function, "source": sources, **self._keywords(), "macros": texts}
        name = name or self._summary()
        super().__init__(name, [record_of(function)], passes, edited=sources, arguments=arguments)
        self.__signature__ = inspect.signature(getattr(rtkernels, function))

    def _summary(self) -> str:
        settings = {**self._changes.macros, **self._changes.tuning}
        names = [getattr(f, "__name__", "function") for f in (self._forward, self._backward) if f]
        parts = [f"edited {file}" for file in self._changes.sources]
        parts += [f"{name}={value}" for name, value in settings.items()]
        return ", ".join(parts + names) or "unchanged"

    def _compile_changed_kernels(self) -> None:
        """So that an error shows in the cell that made it. For a header or a macro, one kernel will do."""
        kernels, sources = self._kernels(), self._changes.sources
        edited = [kernel for kernel in kernels if f"{kernel.entry}.cu" in sources]
        including = [kernel for kernel in kernels if any(f'"{file}"' in kernel.text for file in sources)]
        compile_now(edited or including[:1] or kernels[:1], sources)

    def _run_pass(self, package: str, name: str, host: Host, inputs: Any, *arrays: Any) -> Any:
        backend = host.backend
        if backend == "cpu" and self._changes_cuda and not self._cpu_passes:
            backend = route.TRANSLATOR
        # Only this operator's passes see the changes, so another's kernels never get its macros.
        host = _with(host, backend, self._changes)
        form, function = self._cpu_passes.get(name, (None, None))
        if backend == "cpu" and form and form.serves(inputs):
            with route.choose(variant="+".join(self._other_keys())):  # it may call the operator itself
                return form.adapter(function, host, inputs, *arrays)
        try:
            return kernel_pass(host, package, name)(host, inputs, *arrays)
        except (CompileError, KernelFault) as error:
            raise explained(error, self._edited) from None

    def _keywords(self) -> dict[str, Any]:
        changes = {"macros": self._changes.macros, "launch": self._changes.tuning}
        return {**changes, "forward": self._forward, "backward": self._backward}

    def _changed(self, **changes: Any) -> Variant:
        """A copy with other keyword arguments. Macros and launch parameters are added to its own."""
        own = self._keywords()
        added = {key: own[key] | changes.get(key, {}) for key in ("macros", "launch")}
        return Variant(self._operator, self._changes.sources, **own | changes | added)

    @property
    def launch(self) -> dict[str, int]:
        """The operator's launch parameters, with this variant's values."""
        prefixes = self._records[0].kernels.launch_prefixes
        return {name: n for name, n in launch_table(self._changes).items() if name.startswith(prefixes)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._block():
            return getattr(rtkernels, self._operator)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Variant, name=self.name, **self._keywords()), (self._operator, self._changes.sources)

    def __repr__(self) -> str:
        return f"<Variant of {self._operator}: {self.name}>"
