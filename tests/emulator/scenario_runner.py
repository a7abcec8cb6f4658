"""Runs scenarios of a library on the bytes of stdin. Prints their errors, then the bytes."""

import ctypes
import json
import sys

if __name__ == "__main__":
    library = ctypes.CDLL(sys.argv[1])
    library.error_string.restype = ctypes.c_char_p
    given = sys.stdin.buffer.read()
    errors = []
    for name in sys.argv[2:]:
        # Every scenario starts from the same bytes. Long doubles align them for vector loads.
        data = (ctypes.c_longdouble * (len(given) // 16 + 2))()
        ctypes.memmove(data, given, len(given))
        code = getattr(library, name)(data)
        errors.append(f"{code}: {library.error_string(code).decode()}" if code else None)
    sys.stdout.buffer.write(json.dumps(errors).encode() + b"\n" + bytes(data)[: len(given)])
