"""The socket backend's options, from `backend_options` or the environment."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchkeel.rpc._errors import InitError

NAMES = ("transport", "wait", "tls", "tls_cert", "tls_key", "tls_ca")


@dataclass(frozen=True, slots=True)
class Settings:
    unix_sockets: bool
    polls: bool
    encrypts: bool
    certificate: Any
    private_key: Any
    authority: Any

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Settings:
        def value(name: str) -> Any:
            if isinstance(given := options.get(name), bool) and name == "tls":
                return "on" if given else "off"
            return given or os.environ.get(f"TORCHKEEL_RPC_{name.upper()}") or None

        def is_default(name: str, default: str, other: str) -> bool:
            if (found := value(name) or default) not in (default, other):
                raise InitError(f"{name}: expected {default!r} or {other!r}, found {found!r}")
            return found == default

        encrypts = is_default("tls", "on", "off")
        certificate, key, authority = map(value, NAMES[3:])
        if certificate or key or authority:
            if not (certificate and authority):
                raise InitError("TLS needs both tls_cert and tls_ca; set both, or neither")
            if not encrypts:
                raise InitError("tls is 'off', but tls_cert is set; remove one of them")
        unix, polls = is_default("transport", "auto", "tcp"), is_default("wait", "auto", "sleep")
        return cls(unix, polls, encrypts, certificate, key, authority)
