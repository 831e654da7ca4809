"""Serves bucketed functions over the Open Inference Protocol."""

from .errors import BadRequest
from .model import Model

__all__ = ["BadRequest", "Model"]
