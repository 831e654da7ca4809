"""Serves bucketed functions over the Open Inference Protocol and OpenAI's routes."""

from .errors import BadRequest
from .model import Model, Result

__all__ = ["BadRequest", "Model", "Result"]
