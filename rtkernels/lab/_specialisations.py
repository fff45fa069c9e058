"""Decides a kernel's template arguments and `scalar_t`, from its name and from the arrays' dtypes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from rtkernels.lab._compiled import COMPLEX_OF, REAL_OF, CompiledKernel, is_number_type
from rtkernels.lab._declarations import Declared
from rtkernels.lab._program import GENERIC, Program
from rtkernels.lab._sources import explained
from rtkernels.lab._tokens import items, split_at_commas
from rtkernels.runtime.cuda.source import C_TYPES
from rtkernels.runtime.errors import CompileError

_TYPES = C_TYPES | {whole: f"cuda::std::complex<{C_TYPES[part]}>" for part, whole in COMPLEX_OF.items()}
# Until arrays come, a kernel that follows their dtype is compiled for the first of these that suits it.
_TRIAL_DTYPES = ("float32", "int32", "float16")


class NeedsArguments(ValueError):
    """A template has a parameter that neither the arrays nor its default decide."""


def _may_be_array(parameter: Declared) -> bool:
    return any(token[0] in "*[<" for token in parameter.type)


class Specialisations:
    """One kernel, for each dtype that its type variables may have: `scalar_t`, and its template's.

    Attributes:
        usual: the kernel for float32, as a rule. Its parameters' names and kinds are those of all.
        variable_of: for each array parameter whose dtype is free, the variable that follows it.
    """

    def __init__(self, program: Program, name: str | None) -> None:
        self._program, self._declaration = program, program.find(name)
        self.name = name or self._declaration.bare_name
        self._compiled: dict[tuple[str, str], CompiledKernel] = {}
        self._chosen = self._template_arguments()
        template = [x.name for x in self._declaration.template]
        variables = {name: GENERIC for name in program.generic_names if name not in template}
        variables |= {name: name for name in self._following() if name not in self._chosen}
        self.variables = set(variables.values())
        # Those that spell out the variable come first, since the first array decides.
        self.variable_of = {
            parameter.name: variables[token]
            for parameter in sorted(self._declaration.parameters, key=self._is_derived)
            for token in parameter.type
            if token in variables
        }
        self.usual, self._trial = self._first_that_compiles()
        arrays = {parameter.name: parameter for parameter in self.usual.parameters if parameter.pointer}
        self.variable_of = {name: variable for name, variable in self.variable_of.items() if name in arrays}
        self._complex = {name for name in self.variable_of if arrays[name].dtype in REAL_OF}

    def _is_derived(self, parameter: Declared) -> bool:
        """As `Sum<T>::type*` is, or a pointer to an alias of `scalar_t`."""
        aliases = self._program.generic_names - {GENERIC}
        return "> ::" in " ".join(parameter.type) or bool(aliases & set(parameter.type))

    def _following(self) -> list[str]:
        """The template's type parameters that an array's type is made from."""
        used = {token for x in self._declaration.parameters if _may_be_array(x) for token in x.type}
        return [x.name for x in self._declaration.template if x.is_type and x.name in used]

    def _template_arguments(self) -> dict[str, str]:
        """Those in the name, by parameter. `k<5>` passes over the types that follow the arrays."""
        template, following = self._declaration.template, self._following()
        given = [" ".join(part) for part in split_at_commas(items(self.name.partition("<")[2].rstrip()[:-1]))]
        chosen = {}
        for place, parameter in enumerate(template):
            if "..." in parameter.type:
                chosen[parameter.name], given = ", ".join(given), []
            elif parameter.name in following:
                if given and (is_number_type(given[0]) or len(given) >= len(template) - place):
                    chosen[parameter.name] = given.pop(0)
            elif given:
                chosen[parameter.name] = given.pop(0)
            elif not parameter.default:
                free = ", ".join(x.name for x in template if x.name not in following and not x.default)
                raise NeedsArguments(
                    f"{self.name} is a template, and no array decides its `{parameter}`; choose it in the "
                    f'name, as in "{self._declaration.bare_name}<{free}>"'
                )
        if given:
            raise ValueError(f"{self.name} has too many arguments; the template takes {len(template)}")
        return chosen

    def _expression(self, types: Mapping[str, str]) -> str:
        """Its name in C++. Defaults are spelt out only where another argument comes after them."""
        arguments: dict[str, str] = {}
        needed = 0
        for parameter in self._declaration.template:
            decided = self._chosen.get(parameter.name, types.get(parameter.name))
            if decided is None and parameter.default:
                arguments[parameter.name] = " ".join(arguments.get(x, x) for x in parameter.default)
            else:
                arguments[parameter.name] = "float" if decided is None else decided
                needed = len(arguments)
        listed = ", ".join(filter(None, [*arguments.values()][:needed]))
        return f"{self._declaration.name}<{listed}>" if arguments else self._declaration.name

    def _compile(self, dtypes: Mapping[str, str], instantiated: bool = True) -> CompiledKernel:
        for variable, dtype in dtypes.items():
            if dtype not in _TYPES:
                raise TypeError(f"{self.name}: {variable} cannot be {dtype}; expected {', '.join(_TYPES)}")
        types = {variable: _TYPES[dtype] for variable, dtype in dtypes.items()}
        key = expression, generic_type = self._expression(types), types.get(GENERIC, "float")
        if key in self._compiled:
            return self._compiled[key]
        declared = self._declaration.parameters
        kernel = self._program.compile(self.name, expression, declared, generic_type, instantiated)
        return self._compiled.setdefault(key, kernel) if instantiated else kernel

    def _first_that_compiles(self) -> tuple[CompiledKernel, dict[str, str]]:
        """A kernel for integers alone is no mistake, but an error that every dtype has is raised now."""
        errors: list[CompileError] = []
        for dtype in _TRIAL_DTYPES if self.variable_of else _TRIAL_DTYPES[:1]:
            trial = dict.fromkeys(self.variables, dtype) if errors else {}
            try:
                return self._compile(trial), trial
            except CompileError as error:
                errors.append(error)
        # With two variables, such as values and indices, perhaps no one dtype suits both.
        if len(self.variables) > 1 and not _in_common(errors):
            try:
                return self._compile({}, instantiated=False), {}
            except CompileError:
                pass
        raise explained(errors[0], self._program.files) from None

    def for_variables(self, dtypes: Mapping[str, str]) -> CompiledKernel:
        try:
            return self._compile({**self._trial, **dtypes})
        except CompileError as error:
            chosen = ", ".join(f"{variable} as {dtype}" for variable, dtype in dtypes.items())
            raise explained(error, self._program.files, chosen and f"{self.name}, with {chosen}:\n") from None

    @property
    def is_template(self) -> bool:
        return bool(self._declaration.template)

    def compiles_for(self, dtype: str) -> bool:
        try:
            self.for_variables(dict.fromkeys(self.variables, dtype))
        except CompileError:
            return False
        return True

    def for_arrays(self, dtypes: Mapping[str, str]) -> CompiledKernel:
        """`dtypes` are by parameter, for those that have an array."""
        found: dict[str, str] = {}
        for name, variable in self.variable_of.items():
            if dtype := dtypes.get(name):
                found.setdefault(variable, REAL_OF.get(dtype, dtype) if name in self._complex else dtype)
        return self.for_variables(found)


def _in_common(errors: Iterable[CompileError]) -> set[str]:
    return set.intersection(*({x for x in str(error).splitlines() if ": error" in x} for error in errors))
