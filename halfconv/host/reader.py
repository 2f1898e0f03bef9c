"""Reads one instance of a function, or what stands outside any function."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Protocol

from halfconv.frontend.clang import Cursor
from halfconv.host.cells import Cell
from halfconv.host.expressions import IN_HOST_MEMORY, UNEXPLAINED, bare
from halfconv.host.facts import Call, Declared, Facts, Instance, Launch, TypeNamed, Variable
from halfconv.host.library import Library
from halfconv.host.shapes import RECORDS

FUNCTIONS = ("FUNCTION_DECL", "CXX_METHOD", "CONSTRUCTOR", "DESTRUCTOR", "CONVERSION_FUNCTION")
_LOOPS = ("FOR_STMT", "WHILE_STMT", "DO_STMT", "CXX_FOR_RANGE_STMT")
_DISCARDING = (  # Statements that test or drop the values of their expressions.
    *_LOOPS,
    "COMPOUND_STMT",
    "IF_STMT",
    "SWITCH_STMT",
    "CASE_STMT",
    "DEFAULT_STMT",
    "LABEL_STMT",
    "CXX_TRY_STMT",
    "CXX_CATCH_STMT",
    "UNEXPOSED_STMT",
)
_ON_DEVICE = ("CUDADEVICE_ATTR", "CUDACONSTANT_ATTR", "CUDASHARED_ATTR")
Signature = tuple[list[Cell | None], Cell | None]


class Context(Protocol):
    """What reading one function needs from the program around it."""

    def instance_for(self, callee: Cursor) -> Instance | None: ...
    def note_use(self, declaration: Cursor, is_called: bool) -> None: ...
    def read_class(self, definition: Cursor) -> None: ...


class Reader(Library):
    def __init__(self, facts: Facts, context: Context, instance: Instance | None) -> None:
        super().__init__(facts, instance)
        self.context = context
        self.locals: dict[Cursor, Cell | None] = {}
        self.lambdas: dict[Cursor, Signature] = {}  # By the variable that holds each.
        self.result: Cell | None = None

    def signature(self, instance: Instance) -> None:
        definition = instance.routine.definition
        instance.result = self.result = self.fresh(definition) if definition.kind != "CONSTRUCTOR" else None
        instance.parameters = [self._local(parameter) for parameter in definition.arguments]
        for declaration in (definition, *instance.routine.prototypes):
            self.site(Declared, declaration, [(declaration, instance.result)], False, definition)
            parameters = [child for child in declaration.children if child.kind == "PARM_DECL"]
            for parameter, cell, model in zip(
                parameters, instance.parameters, definition.arguments, strict=False
            ):
                self.site(Declared, parameter, [(parameter, cell)], False, model)
                self._initialiser(parameter, cell)

    def body(self, definition: Cursor) -> None:
        member = None
        for child in definition.children:
            if child.kind == "MEMBER_REF" and child.referenced:  # A constructor's `member(value)`.
                self.facts.words.see(child)
                member = self.field(None, child.referenced, child.referenced)
            elif child.is_expression and definition.kind == "CONSTRUCTOR":
                shape = self.shape(child)
                if member is None and shape and shape.struct and not shape.struct.plain:  # A base class.
                    self.value(child)
                else:
                    self.flow(child, member)
                member = None
            elif child.is_expression:
                self.flow(child, None)
            elif child.kind.endswith("_STMT"):
                self.statement(child)

    def statement(self, cursor: Cursor, stands_alone: bool = False) -> None:
        kind = cursor.kind
        if cursor.is_expression:
            self.value(cursor)
        elif kind in ("DECL_STMT", "VAR_DECL"):
            self.declare(cursor.children if kind == "DECL_STMT" else [cursor], stands_alone)
        elif kind == "RETURN_STMT":
            for value in cursor.expressions:
                self.flow(value, self.result)
        elif kind in _DISCARDING:
            parts = cursor.children
            repeats = kind in _LOOPS and not (kind == "DO_STMT" and parts[-1].constant == 0)
            if kind == "CXX_FOR_RANGE_STMT" and parts[0].kind == "VAR_DECL":
                self._range(*parts[:2])
                parts = parts[2:]
            self.loops += repeats
            for part in parts:
                self.statement(part, kind == "COMPOUND_STMT")
            self.loops -= repeats
        elif cursor.children:
            self.unexplained(cursor)

    def _range(self, variable: Cursor, items: Cursor) -> None:
        cell = self._local(variable)
        self.site(Declared, variable, [(variable, cell)], False)
        self.flow(bare(items), cell)

    def declare(self, declarations: Sequence[Cursor], can_split: bool) -> None:
        """The declarations of one statement."""
        declarators = []
        for declaration in declarations:
            if declaration.kind in RECORDS:
                self.context.read_class(declaration)
            elif declaration.kind != "VAR_DECL":
                self.unexplained(declaration)
            else:
                is_shared = self.instance is None or declaration.storage == "EXTERN"
                cell = self.variable(declaration, declaration) if is_shared else self._local(declaration)
                self.facts.words.see(declaration)
                self._initialiser(declaration, cell)
                declarators.append((declaration, cell))
        # One that is not followed still has a say in its text, which elsewhere may declare a buffer.
        if declarators:
            self.site(Declared, declarators[0][0], declarators, can_split)

    def declare_fields(self, fields: Sequence[Cursor], owner: Cell) -> None:
        for _, group in groupby(fields, key=lambda field: field.place.start):
            declarators = [(field, self.field(owner, field, field)) for field in group]
            for field, cell in declarators:
                for default in field.expressions:
                    is_size = field.layers.around.startswith("[") and not default.layers.around
                    self.flow(default, None if is_size else cell)
                if cell and not self.is_storage(field):
                    self.facts.variables.append(Variable(cell, field, None))
                    self.facts.names.append((cell, -1, field.name))  # It stands for that of every object.
            self.site(Declared, declarators[0][0], declarators, True)

    def _initialiser(self, declaration: Cursor, cell: Cell | None) -> None:
        parts = declaration.expressions
        value = parts[-1] if parts and declaration.initialiser else None
        if value and bare(value).kind == "LAMBDA_EXPR" and declaration.kind == "VAR_DECL" and self.instance:
            self.lambdas[declaration] = self._lambda(bare(value))
            return
        for part in parts:
            self.flow(part, cell if part is value else None)

    def _local(self, declaration: Cursor) -> Cell | None:
        self.facts.words.see(declaration)
        is_array = self.is_storage(declaration)
        cell = self.foreign(declaration, IN_HOST_MEMORY, "host") if is_array else self.fresh(declaration)
        self.locals[declaration] = cell
        if cell and not is_array and self.instance:
            self.facts.variables.append(Variable(cell, declaration, self.instance))
            self.facts.names.append((cell, self.depth, declaration.name))
        return cell

    def reference(self, cursor: Cursor) -> Cell | None:
        self.facts.words.see(cursor)
        for argument in cursor.expressions:  # Of a template.
            self.flow(argument, None)
        declaration = cursor.referenced
        if declaration and declaration.kind in FUNCTIONS:
            self.context.note_use(declaration, is_called=False)
            if declaration.has("CUDAGLOBAL_ATTR") and hash(cursor) not in self.asked_about:
                self.facts.pointed_to.add(self.facts.kernel_key(declaration))
            return None
        if declaration in self.lambdas:
            self._expose(self.lambdas[declaration], cursor)
        if declaration and declaration.kind in ("VAR_DECL", "PARM_DECL"):
            return self.variable(declaration, cursor)
        if declaration and declaration.kind == "FIELD_DECL":  # As in `&Struct::member`.
            self.escape(self.field(None, declaration, declaration), UNEXPLAINED, cursor)
        return self.foreign(cursor, UNEXPLAINED)

    def variable(self, declaration: Cursor, use: Cursor) -> Cell | None:
        if declaration in self.locals:
            return self.locals[declaration]
        is_local = (
            any(scope.kind in FUNCTIONS for scope in declaration.scopes) and declaration.storage != "EXTERN"
        )
        if not is_local:
            self.context.note_use(declaration, is_called=False)
        if self.shape(use) is None:
            return None
        if any(map(declaration.has, _ON_DEVICE)):
            return self.foreign(use, f"it is stored in {declaration.name}, which device code can see")
        if self.is_storage(declaration):
            return self.foreign(use, IN_HOST_MEMORY, "host")
        if is_local or not declaration.is_users or declaration.template:
            return self.foreign(use, f"it is stored in {declaration.name}, which halfconv cannot rewrite")
        key = self.facts.key(declaration)
        if key not in self.facts.shared:
            cell = self.facts.shared[key] = self.fresh(use) or Cell()
            self.facts.variables.append(Variable(cell, declaration, None))
            self.facts.names.append((cell, 0, declaration.name))
        return self.facts.shared[key]

    def closure(self, cursor: Cursor) -> None:
        self._expose(self._lambda(cursor), cursor)

    def _expose(self, signature: Signature, cursor: Cursor) -> None:
        for cell in (*signature[0], signature[1]):
            self.escape(cell, "it passes through a lambda that is handed to other code", cursor)
            self.facts.marks += [(cell, "unknown")] if cell else []

    def _lambda(self, cursor: Cursor) -> Signature:
        *head, body = cursor.children
        at = self.facts.words.real(cursor.spelled_at)
        text = self.facts.words.texts.get(at.file)
        opening = text.code[at.start :].partition(b"{")[0] if text else b"[a=]"
        parameters, renames = (
            [],
            re.search(rb"\w\s*([=(]|\Z)", opening.partition(b"]")[0] + b"]" * (b"]" in opening)),
        )
        for part in head:
            if part.kind == "PARM_DECL":
                parameters.append(cell := self._local(part))
                self.site(Declared, part, [(part, cell)], False)
                self._initialiser(part, cell)
            elif part.is_expression and not renames:
                self.value(part)
            elif part.is_expression:
                self.escape(self.value(part), "a lambda captures it under another name", part)
        returned = [
            value for inner in body.walk() if inner.kind == "RETURN_STMT" for value in inner.expressions
        ]
        outer, self.result = self.result, next(filter(None, map(self.fresh, returned)), None)
        if b"->" in opening:
            self.escape(self.result, "it is returned by a lambda that names its type", cursor)
        self.loops += 1  # It may be called from one.
        self.statement(body)
        self.loops -= 1
        result, self.result = self.result, outer
        return parameters, result

    def call(self, cursor: Cursor) -> Cell | None:
        callee, arguments = cursor.referenced, cursor.arguments
        if callee is None and len(arguments) == 1 == len(cursor.expressions) and cursor.layers.record:
            return self.value(arguments[0])  # A copy that is elided.
        if callee is None or callee.kind not in FUNCTIONS:
            return self.unexplained(cursor, "it is passed through a function pointer" * bool(callee))
        holder = bare(arguments[0]) if callee.name == "operator()" and arguments else None
        if holder and holder.kind == "DECL_REF_EXPR" and holder.referenced in self.lambdas:
            return self._bind(cursor, arguments[1:], *self.lambdas[holder.referenced])
        owner = self._callee_parts(cursor, callee)
        if any(scope.is_closure for scope in callee.scopes[-1:]):  # Its body is read where it is written.
            for argument in arguments:
                self.escape(self.value(argument), "it is passed to a lambda that is handed around", cursor)
            return self.foreign(cursor, "it may come from a lambda that is handed around")
        if callee.has("CUDAGLOBAL_ATTR"):
            self.site(
                Launch,
                cursor,
                self.facts.kernel_key(callee),
                [self.value(argument) for argument in arguments],
            )
            return None
        if not callee.is_users or callee.name.startswith("__builtin_"):
            return self.library_call(cursor, callee)
        if (
            callee.kind != "FUNCTION_DECL"
            and len(arguments) > len(callee.arguments)
            and "operator" in callee.name
        ):
            owner, arguments = self.value(arguments[0]), arguments[1:]
        if callee.kind == "CONSTRUCTOR" or callee.name == "operator=":
            owner = owner or self.fresh(cursor)
            if _is_implicit(callee):
                return self._copied(cursor, arguments, owner)
        self.context.note_use(callee, is_called=True)
        instance = None if callee.is_virtual else self.context.instance_for(callee)
        if instance is None:
            advice = "" if callee.template else "; pass its file too, unless that is C"
            why = "which is virtual" if callee.is_virtual else f"whose code halfconv does not see{advice}"
            text = f"it is passed to {callee.name}, {why}"
            for cell in (*map(self.value, arguments), None if callee.is_virtual else owner):
                self.escape(cell, text, cursor)
            return self.foreign(cursor, text.replace("it is passed to", "it may come from"))
        site = self.site(Call, cursor, instance)
        assert isinstance(site, Call)
        instance.callers.append(site)
        result = self._bind(cursor, arguments, instance.parameters, instance.result)
        return owner if callee.kind == "CONSTRUCTOR" else result

    def _callee_parts(self, cursor: Cursor, callee: Cursor) -> Cell | None:
        """Reads all but the arguments, and gives the object whose member function is called."""
        # Two cursors for one expression may differ in the declaration that they were reached from.
        owner, arguments = None, set(map(hash, cursor.arguments))
        for part in (part for part in cursor.expressions if hash(part) not in arguments):
            inner = bare(part)
            if inner.kind in ("DECL_REF_EXPR", "MEMBER_REF_EXPR") and inner.referenced == callee:
                self.facts.words.see(inner)
                for before in inner.expressions:
                    if inner.kind == "MEMBER_REF_EXPR" and before is inner.expressions[0]:
                        owner = self.owner(before)
                    else:
                        self.flow(before, None)
            else:
                self.flow(part, None)
        return owner

    def _copied(self, cursor: Cursor, arguments: list[Cursor], cell: Cell | None) -> Cell | None:
        for argument in arguments:
            self.flow(argument, cell)
        if cell and cursor.has("TYPE_REF"):
            self.site(TypeNamed, cursor, cell)
        return cell

    def _bind(
        self, cursor: Cursor, arguments: list[Cursor], parameters: list[Cell | None], result: Cell | None
    ) -> Cell | None:
        for argument, parameter in zip(arguments, parameters, strict=False):
            self.flow(argument, parameter)
        for argument in arguments[len(parameters) :]:
            self.escape(self.value(argument), "it is passed as a variadic argument", argument)
        return result if self.shape(cursor) else None


def _is_implicit(member: Cursor) -> bool:
    """Whether the compiler writes it, as it does for one that stands at its class's own name."""
    return member.is_defaulted or member.span == member.scopes[-1].span or not member.place.file
