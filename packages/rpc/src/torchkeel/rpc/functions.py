"""Decorators for functions that are called remotely."""

from torchkeel.rpc._core.async_execution import async_execution

__all__ = ["async_execution"]
