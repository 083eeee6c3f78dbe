"""The first part of every message: a header, a pickle of extras if there are any, and a body.

The extras are plain data, kept apart so that they can be read even where the body cannot:
propagators' payloads, the RRefs in the body, the autograd context, the device map for the answer,
and, for `remote`, the id under which the callee keeps the result. Further parts are the body's
large buffers.
"""

import struct

VERSION = 1
"""Workers compare it when they start."""

HEADER = struct.Struct("<BQQI")
"""Kind, sender's incarnation, call number, and length of the extras."""

CALL, RESULT, ERROR, NOTE, PING, PONG, HELLO, GOODBYE = range(8)

NO_EXTRAS = (None, None, None, None, None)
