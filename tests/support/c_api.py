"""The C API through cffi, declared from its own header."""

import re

import cffi

from tests.support.program import BUILD, ROOT

HEADER = (ROOT / "runtime/include/lockstep/lockstep.h").read_text()
FUNCTIONS = {
    name: re.findall(r"(\w+)(?:,|$)", "" if arguments == "void" else arguments)
    for name, arguments in re.findall(r"LOCKSTEP_API [^(]*lockstep_(\w+)\(([^)]*)\)", HEADER)
}
ffi = cffi.FFI()
ffi.cdef(re.sub(r'(?m)^(#.*|extern "C" \{|\})$|LOCKSTEP_API', "", HEADER))
lib = ffi.dlopen(str(BUILD / "lib" / "liblockstep.so"))
NULL = ffi.NULL
_kept = []


class CError(Exception):
    def __init__(self, status):
        super().__init__(text(lib.lockstep_last_error()))
        self.status, self.field = status, text(lib.lockstep_last_error_field())


def text(pointer, length=None):
    if pointer == NULL:
        return None
    return (ffi.string(pointer) if length is None else ffi.unpack(pointer, length)).decode()


def convert(kind, value):
    """A Python value for a field or argument of that C type. It is kept for good."""
    if value is None:
        return NULL
    if isinstance(value, list):
        items = [convert(kind.item, item) for item in value]
        items = [
            item[0] if isinstance(item, ffi.CData) and kind.item.kind == "struct" else item
            for item in items
        ]
        value = ffi.new(ffi.getctype(kind.item, "[]"), items)
    elif isinstance(value, tuple):
        return [
            convert(field.type, each) for (_, field), each in zip(kind.fields, value, strict=True)
        ]
    elif kind.cname == "char *" and not isinstance(value, ffi.CData):
        value = ffi.new("char[]", str(value).encode())
    elif kind.kind == "function" and not isinstance(value, ffi.CData):
        value = ffi.callback(kind, value)
    _kept.append(value)
    return value


def new(name, /, **values):
    """A struct with its size set. A list sets the count that follows its field."""
    struct = ffi.new(f"lockstep_{name}*")
    struct.size = ffi.sizeof(struct[0])
    fields = dict(ffi.typeof(struct[0]).fields)
    following = dict(zip(fields, list(fields)[1:], strict=False))
    for field, value in values.items():
        setattr(struct, field, convert(fields[field].type, value))
        if isinstance(value, list):
            setattr(struct, following[field], len(value))
    _kept.append(struct)
    return struct


def signature(name):
    return ffi.typeof(getattr(lib, f"lockstep_{name}"))


def arguments(name, *given):
    """Those given, and then a place for each result."""
    kinds = signature(name).args
    inputs = [convert(kind, value) for kind, value in zip(kinds, given, strict=False)]
    return inputs + [ffi.new(kind) for kind in kinds[len(given) :]]


def call(name, *given):
    """Gives the function's results, or raises."""
    values = arguments(name, *given)
    if status := getattr(lib, f"lockstep_{name}")(*values):
        raise CError(status)
    results = [place[0] for place in values[len(given) :]]
    return results[0] if len(results) == 1 else results


def owned(name, *given):
    """The function's first result, which `lockstep_free` gets in the end."""
    result = call(name, *given)
    return ffi.gc(result, lib.lockstep_free) if result != NULL else NULL


def array(name, *given):
    pointer, count = call(name, *given)
    items = ffi.unpack(pointer, count)
    lib.lockstep_free(pointer)
    return items


def linked(first):
    _kept.append(first)
    while first != NULL:
        yield first
        first = first.next


def tokens_of(struct):
    return [struct.tokens[i] for i in range(struct.token_count)]
